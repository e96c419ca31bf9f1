-- A lab as schema version 2 wrote it. It must open in every later version, so never edit it.
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE bottlenecks (
        run INTEGER NOT NULL REFERENCES runs,
        address TEXT NOT NULL,
        passing INTEGER NOT NULL,
        bottleneck TEXT NOT NULL,    -- JSON Bottleneck
        PRIMARY KEY (run, address, passing)
    );
INSERT INTO "bottlenecks" VALUES(1,'CPU-0',1,'{"jobs":2,"reason":"the group grows in steps, and this size must first be timed","passing":true,"looser_limit":null,"looser_gain":null}');
INSERT INTO "bottlenecks" VALUES(1,'CPU-0',0,'{"jobs":3,"reason":"max_jobs_per_device is 3","passing":false,"looser_limit":null,"looser_gain":null}');
CREATE TABLE clashes (           -- pairs of which one ran out of memory
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        partner_workload TEXT NOT NULL,
        PRIMARY KEY (device_kind, workload, partner_workload)
    );
CREATE TABLE coruns (
        job INTEGER NOT NULL REFERENCES jobs,
        partner INTEGER NOT NULL REFERENCES jobs,
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        partner_workload TEXT NOT NULL,
        slowdown REAL,
        seconds REAL NOT NULL,
        predicted REAL,
        upper REAL,
        outdated INTEGER NOT NULL DEFAULT 0,  -- one of the two has since been profiled again
        PRIMARY KEY (job, partner)
    );
INSERT INTO "coruns" VALUES(1,2,'CPU core (AMD EPYC)','w','w',1.0,3.05374130099880858324e+00,1.00346873948025416822e+00,1.05346873948025421263e+00,0);
CREATE TABLE drains (
        address TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        suspend INTEGER NOT NULL     -- whether its running jobs are asked to leave
    );
CREATE TABLE drivers (device_kind TEXT PRIMARY KEY, driver TEXT NOT NULL);
CREATE TABLE estimates (
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        partner_workload TEXT NOT NULL,
        slowdown REAL,
        upper REAL,
        source TEXT NOT NULL,
        basis TEXT NOT NULL,
        PRIMARY KEY (device_kind, workload, partner_workload)
    );
CREATE TABLE events (
        id INTEGER PRIMARY KEY,
        job INTEGER NOT NULL REFERENCES jobs,
        at REAL NOT NULL,            -- Unix time
        kind TEXT NOT NULL,
        detail TEXT NOT NULL
    );
INSERT INTO "events" VALUES(1,1,1.79871223088658189776e+09,'started','alone');
INSERT INTO "events" VALUES(2,1,1.79871223626643705366e+09,'profiled','');
INSERT INTO "events" VALUES(3,2,1.79871223626643705366e+09,'started','beside seed 0: both stay within their limits, even at the upper bounds');
INSERT INTO "events" VALUES(4,1,1.7987122397226576805e+09,'measured','beside seed 1');
INSERT INTO "events" VALUES(5,3,1.79871223982528209684e+09,'started','beside 2 jobs: all stay within their limits, even at the upper bounds');
INSERT INTO "events" VALUES(6,1,1.79871224390284395215e+09,'ended','done');
INSERT INTO "events" VALUES(7,4,1.79871224390284395215e+09,'started','beside 2 jobs: all stay within their limits, even at the upper bounds');
INSERT INTO "events" VALUES(8,2,1.79871224930193233495e+09,'ended','done');
INSERT INTO "events" VALUES(9,5,1.79871224930193233495e+09,'started','beside 2 jobs: all stay within their limits, even at the upper bounds');
INSERT INTO "events" VALUES(10,4,1.7987122517355208397e+09,'paused','to time seed 2 alone');
INSERT INTO "events" VALUES(11,5,1.7987122517355208397e+09,'paused','to time seed 2 alone');
INSERT INTO "events" VALUES(12,4,1.79871225224420142174e+09,'resumed','');
INSERT INTO "events" VALUES(13,5,1.79871225224420142174e+09,'resumed','');
INSERT INTO "events" VALUES(14,3,1.79871225285169339174e+09,'ended','done');
INSERT INTO "events" VALUES(15,4,1.79871225739792442322e+09,'ended','done');
INSERT INTO "events" VALUES(16,5,1.79871226294300508505e+09,'ended','done');
CREATE TABLE finishers (         -- the runs that have an on_finish command
        run INTEGER PRIMARY KEY REFERENCES runs,
        started INTEGER NOT NULL DEFAULT 0,
        error TEXT                   -- NULL until the command has ended, and empty if it succeeded
    );
CREATE TABLE group_runs (
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        partner_workloads TEXT NOT NULL,  -- JSON list, sorted
        slowdown REAL,               -- NULL if the job ran out of memory
        seconds REAL NOT NULL,
        outdated INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (device_kind, workload, partner_workloads)
    );
INSERT INTO "group_runs" VALUES('CPU core (AMD EPYC)','w','["w", "w"]',1.00001683302994348601e+00,2.88612259419969632281e+01,0);
CREATE TABLE holds (address TEXT PRIMARY KEY, reason TEXT NOT NULL);
CREATE TABLE imported (
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        origin TEXT NOT NULL,        -- the device that the table named
        figures TEXT NOT NULL,       -- JSON: the job's row of a solo table
        PRIMARY KEY (device_kind, workload)
    );
CREATE TABLE jobs (
        id INTEGER PRIMARY KEY,
        run INTEGER NOT NULL REFERENCES runs,
        name TEXT NOT NULL,
        command TEXT NOT NULL,       -- JSON: a string for the shell, or a list
        cwd TEXT NOT NULL,
        workload TEXT NOT NULL,
        max_slowdown REAL NOT NULL,
        steps INTEGER,
        env_names TEXT NOT NULL,     -- JSON list. The values may be secret, and are never stored.
        pinned TEXT,                 -- the name of the job that it is to start beside
        apart TEXT NOT NULL,         -- JSON list of the names that it may not be beside
        options TEXT NOT NULL,       -- JSON: the keyword-only arguments of Job that were given
        submitted_at REAL NOT NULL,  -- Unix time
        attempt INTEGER NOT NULL,    -- a retry is a new row under the same name
        retried INTEGER NOT NULL DEFAULT 0,
        cancel INTEGER NOT NULL DEFAULT 0,  -- These three are a client's requests.
        hold INTEGER NOT NULL DEFAULT 0,
        move_to TEXT,                -- an address, until the job is there
        state TEXT NOT NULL DEFAULT 'queued',  -- from here on, set by the supervisor alone
        status TEXT NOT NULL DEFAULT '{}',  -- JSON Status, less its state
        history TEXT,                -- JSON History, from when it first has a partner
        memo TEXT                    -- JSON: what a new supervisor needs of a running job
    , steps_learned INTEGER NOT NULL DEFAULT 0, digest TEXT, updated INTEGER NOT NULL DEFAULT 0, aborted INTEGER NOT NULL DEFAULT 0);
INSERT INTO "jobs" VALUES(1,1,'seed 0','"python train.py --steps 600"','/project','w',1.3,NULL,'[]',NULL,'[]','{}',1.79871223051905584338e+09,1,0,0,0,NULL,'done','{"device":"CPU-0","exit_code":0,"slowdown":1.0006443614613978,"partners":["seed 1","seed 2"],"steps_done":600,"wait_s":0.3675257126760698,"run_s":12.931602272999953,"paused_s":0.0,"error":"","queued_s":0.3675257126760698,"projected_slowdown":1.0006443614613978,"remaining_s":null,"stopped":false,"crowded_out":false,"remaining_error":null,"stepping":true,"suspends_by":"","suspensions":0,"suspended_s":0.0,"stays":[],"serving":null,"energy_j":null,"others":[],"doubt":"","steps":null,"note":"","stepless_s":0.011707144814128156,"resumed":false,"ended_short":false,"notes":[],"may_have_finished":false,"edits":[]}','{"width_s":0.5,"points":[[5.75,1.0,0.0],[6.77,1.0004,0.0],[7.78,1.0007,0.0],[8.8,1.0008,0.0],[9.31,1.0013,0.0],[10.33,1.0017,0.0],[11.35,1.0014,0.0],[12.37,1.0013,0.0],[13.3,1.0006,0.0]]}',NULL,0,'sha256:dee65d4542d493837ab2',0,0);
INSERT INTO "jobs" VALUES(2,1,'seed 1','"python train.py --steps 600"','/project','w',1.3,NULL,'[]',NULL,'[]','{}',1.79871223051905584338e+09,1,0,0,0,NULL,'done','{"device":"CPU-0","exit_code":0,"slowdown":1.0001482445787768,"partners":["seed 0","seed 2","seed 3"],"steps_done":600,"wait_s":5.74738231693118,"run_s":12.95467914800065,"paused_s":0.0,"error":"","queued_s":5.74738231693118,"projected_slowdown":1.0001482445787768,"remaining_s":null,"stopped":false,"crowded_out":false,"remaining_error":null,"stepping":true,"suspends_by":"","suspensions":0,"suspended_s":0.0,"stays":[],"serving":null,"energy_j":null,"others":[],"doubt":"","steps":null,"note":"","stepless_s":0.014038240388895673,"resumed":false,"ended_short":false,"notes":[],"may_have_finished":false,"edits":[]}','{"width_s":0.5,"points":[[6.77,1.0018,0.0],[7.78,1.0007,0.0],[8.8,1.0004,0.0],[9.31,1.0016,0.0],[10.33,1.0011,0.0],[11.35,1.0007,0.0],[12.37,1.0006,0.0],[13.38,1.0014,0.0],[14.41,1.0007,0.0],[15.42,1.0003,0.0],[16.44,1.0003,0.0],[17.46,1.0002,0.0],[18.48,1.0002,0.0],[18.7,1.0001,0.0]]}',NULL,0,'sha256:dee65d4542d493837ab2',0,0);
INSERT INTO "jobs" VALUES(3,1,'seed 2','"python train.py --steps 600"','/project','w',1.3,NULL,'[]',NULL,'[]','{}',1.79871223051905584338e+09,1,0,0,0,NULL,'done','{"device":"CPU-0","exit_code":0,"slowdown":1.000113867524116,"partners":["seed 0","seed 1","seed 3","seed 4"],"steps_done":600,"wait_s":9.306226553513625,"run_s":12.954922042999897,"paused_s":0.0,"error":"","queued_s":9.306226553513625,"projected_slowdown":1.000113867524116,"remaining_s":0.0,"stopped":false,"crowded_out":false,"remaining_error":0.0,"stepping":true,"suspends_by":"","suspensions":0,"suspended_s":0.0,"stays":[],"serving":null,"energy_j":null,"others":[],"doubt":"","steps":600,"note":"","stepless_s":0.010767515388435456,"resumed":false,"ended_short":false,"notes":[],"may_have_finished":false,"edits":[]}','{"width_s":0.5,"points":[[10.33,1.0014,0.0],[11.35,1.0006,0.0],[12.37,1.0005,0.0],[13.38,1.0018,0.0],[14.41,1.0003,0.0],[15.42,1.0004,0.0],[16.44,1.0004,0.0],[17.46,1.0003,0.0],[18.48,1.0003,0.0],[18.78,1.0032,0.0],[19.9,1.0,0.0],[20.91,1.0007,0.0],[21.22,1.0004,0.0],[21.73,1.0,0.0],[22.26,1.0001,0.0]]}',NULL,0,'sha256:dee65d4542d493837ab2',0,0);
INSERT INTO "jobs" VALUES(4,1,'seed 3','"python train.py --steps 600"','/project','w',1.3,NULL,'[]',NULL,'[]','{}',1.79871223051905584338e+09,1,0,0,0,NULL,'done','{"device":"CPU-0","exit_code":0,"slowdown":1.0374495103255703,"partners":["seed 1","seed 2","seed 4"],"steps_done":600,"wait_s":13.383788635932433,"run_s":13.417751540999234,"paused_s":0.5086809320000611,"error":"","queued_s":13.383788635932433,"projected_slowdown":1.0374495103255703,"remaining_s":0.0,"stopped":false,"crowded_out":false,"remaining_error":0.0,"stepping":true,"suspends_by":"","suspensions":0,"suspended_s":0.0,"stays":[],"serving":null,"energy_j":null,"others":[],"doubt":"","steps":600,"note":"","stepless_s":0.011042935260533682,"resumed":false,"ended_short":false,"notes":[],"may_have_finished":false,"edits":[]}','{"width_s":0.5,"points":[[14.41,1.0042,0.0],[15.42,1.002,0.0],[16.44,1.0014,0.0],[17.46,1.0011,0.0],[18.48,1.0009,0.0],[18.78,1.0001,0.0],[19.9,1.0001,0.0],[20.91,1.0,0.0],[21.22,1.0005,0.0],[21.73,1.0379,0.51],[22.33,1.0413,0.51],[23.44,1.0379,0.51],[24.45,1.0379,0.51],[25.46,1.0377,0.51],[26.47,1.0376,0.51],[26.8,1.0374,0.51]]}',NULL,0,'sha256:dee65d4542d493837ab2',0,0);
INSERT INTO "jobs" VALUES(5,1,'seed 4','"python train.py --steps 600"','/project','w',1.3,NULL,'[]',NULL,'[]','{}',1.79871223051905584338e+09,1,0,0,0,NULL,'done','{"device":"CPU-0","exit_code":0,"slowdown":1.038692691572268,"partners":["seed 2","seed 3"],"steps_done":600,"wait_s":18.78287662551338,"run_s":13.455241915000443,"paused_s":0.5086809320000611,"error":"","queued_s":18.78287662551338,"projected_slowdown":1.038692691572268,"remaining_s":0.0,"stopped":false,"crowded_out":false,"remaining_error":0.0,"stepping":true,"suspends_by":"","suspensions":0,"suspended_s":0.0,"stays":[],"serving":null,"energy_j":null,"others":[],"doubt":"","steps":600,"note":"","stepless_s":0.012964527000804082,"resumed":false,"ended_short":false,"notes":[],"may_have_finished":false,"edits":[]}','{"width_s":0.5,"points":[[19.9,1.0003,0.0],[20.91,1.0003,0.0],[21.22,1.0007,0.0],[21.73,1.0396,0.51],[22.33,1.0427,0.51],[23.44,1.0393,0.51],[24.45,1.0392,0.51],[25.46,1.0391,0.51],[26.47,1.039,0.51],[26.88,1.0408,0.51],[27.99,1.0386,0.51],[29.0,1.0386,0.51],[30.01,1.0386,0.51],[31.01,1.0387,0.51],[32.24,1.0387,0.51]]}',NULL,0,'sha256:dee65d4542d493837ab2',0,0);
CREATE TABLE kept_lengths (
        job INTEGER PRIMARY KEY,
        workload TEXT NOT NULL,
        digest TEXT,
        steps INTEGER
    );
CREATE TABLE profiles (
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        measured_at REAL NOT NULL,   -- Unix time
        profile TEXT NOT NULL,       -- JSON Profile
        outdated INTEGER NOT NULL,   -- the driver has changed since
        PRIMARY KEY (device_kind, workload)
    );
INSERT INTO "profiles" VALUES('CPU core (AMD EPYC)','w',1.79871223627497410771e+09,'{"workload":"w","device_kind":"CPU core (AMD EPYC)","steps":196,"step_s":0.0212097720408175,"step_std_s":9.836522768047918e-05,"busy_share":0.051655214051024,"host_share":null,"peak_memory_mib":13.95703125,"workers":1,"startup_s":0.2022760969994124,"utilisation":[[0.31,0.229],[0.51,0.097],[0.72,0.0],[0.92,0.049],[1.12,0.099],[1.32,0.049],[1.53,0.049],[1.73,0.0],[1.93,0.098],[2.14,0.049],[2.34,0.049],[2.54,0.049],[2.74,0.049],[2.95,0.049],[3.15,0.049],[3.35,0.049],[3.56,0.049],[3.76,0.049],[3.96,0.049],[4.16,0.049],[4.37,0.049],[4.57,0.099],[4.77,0.0],[4.97,0.099],[5.18,0.049],[5.38,0.049]],"note":"stopped early: its peak memory may lie ahead","ranks":[],"host_memory_mib":null,"gap_share":0.0,"uncountable":false,"uses_ddp":false}',0);
CREATE TABLE run_options (
        run INTEGER PRIMARY KEY REFERENCES runs,
        max_jobs_per_device INTEGER, -- NULL leaves the size limit to the policy
        fail_fast INTEGER NOT NULL
    );
INSERT INTO "run_options" VALUES(1,3,0);
CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        submitted_at REAL NOT NULL,  -- Unix time
        policy TEXT NOT NULL,
        devices TEXT NOT NULL,       -- JSON list of DeviceInfo
        dry_run TEXT,                -- JSON DryRun, if the run only measures
        own_policy BLOB              -- a user's policy, pickled, until the run has ended
    );
INSERT INTO "runs" VALUES(1,1.79871223051905584338e+09,'tensorshare','[{"name":"cpu:0","address":"CPU-0","kind":"CPU core (AMD EPYC)","note":"","exclusive":false,"driver":"","index":null,"beside_others":false,"machine":"","cluster":"","shared":"","mps":false}]',NULL,NULL);
CREATE TABLE timings (
        id INTEGER PRIMARY KEY,
        job INTEGER REFERENCES jobs, -- the meter; NULL if imported
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        partner_workload TEXT NOT NULL,
        slowdown REAL NOT NULL,
        seconds REAL,
        outdated INTEGER NOT NULL DEFAULT 0
    );
CREATE TABLE used_ids (
        last_job INTEGER NOT NULL,
        last_run INTEGER NOT NULL,
        last_dry_run INTEGER NOT NULL  -- Dry runs count down from -1. In version 1 they counted as runs.
    );
INSERT INTO "used_ids" VALUES(0,0,0);
CREATE TABLE whole_runs (
        id INTEGER PRIMARY KEY,
        device_kind TEXT NOT NULL,
        workload TEXT,               -- NULL once the workload has been profiled again
        scored INTEGER NOT NULL,     -- whether the run tells of the machine's drift
        run TEXT NOT NULL            -- JSON WholeRun
    );
INSERT INTO "whole_runs" VALUES(3,'CPU core (AMD EPYC)','w',0,'{"device_kind":"CPU core (AMD EPYC)","workload":"w","step_s":0.021183999010015376,"tail_s":0.010767515388435456,"misses":[]}');
INSERT INTO "whole_runs" VALUES(4,'CPU core (AMD EPYC)','w',0,'{"device_kind":"CPU core (AMD EPYC)","workload":"w","step_s":0.021197109891735223,"tail_s":0.011042935260533682,"misses":[]}');
INSERT INTO "whole_runs" VALUES(5,'CPU core (AMD EPYC)','w',0,'{"device_kind":"CPU core (AMD EPYC)","workload":"w","step_s":0.021223975006598395,"tail_s":0.012964527000804082,"misses":[]}');
CREATE TABLE workloads (
        workload TEXT PRIMARY KEY,
        name TEXT NOT NULL,          -- of the latest job with this key
        family TEXT NOT NULL
    );
INSERT INTO "workloads" VALUES('w','seed 4','w');
CREATE INDEX jobs_by_run ON jobs (run, name);
CREATE INDEX jobs_by_workload ON jobs (workload, state);
CREATE INDEX open_jobs ON jobs (id) WHERE state IN ('queued', 'running', 'suspended');
CREATE INDEX events_by_job ON events (job);
CREATE UNIQUE INDEX imports ON timings (device_kind, workload, partner_workload) WHERE job IS NULL;
CREATE INDEX kept_lengths_by_workload ON kept_lengths (workload);
CREATE INDEX whole_runs_by_workload ON whole_runs (device_kind, workload);
CREATE INDEX scored_runs ON whole_runs (device_kind) WHERE scored;
COMMIT;
