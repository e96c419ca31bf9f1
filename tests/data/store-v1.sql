-- A lab as schema version 1 wrote it. It must open in every later version, so never edit it.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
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
INSERT INTO "coruns" VALUES(2,3,'CPU core','w','w',1.00619369283415061033e+00,3.14785496400145348161e+00,1.00666997919170930764e+00,1.08144731400645444097e+00,0);
INSERT INTO "coruns" VALUES(3,2,'CPU core','w','w',1.00093050005772421506e+00,3.1446489030058728531e+00,1.00666997919170930764e+00,1.08144731400645444097e+00,0);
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
INSERT INTO "events" VALUES(1,1,1.79823727089308977125e+09,'started','');
INSERT INTO "events" VALUES(2,1,1.79823727348146319383e+09,'profiled','');
INSERT INTO "events" VALUES(3,1,1.79823727379056525228e+09,'ended','done');
INSERT INTO "events" VALUES(4,2,1.79823727570616149901e+09,'started','beside b: both stay within their limits, even at the upper bounds');
INSERT INTO "events" VALUES(5,3,1.79823727570616149901e+09,'started','beside a: both stay within their limits, even at the upper bounds');
INSERT INTO "events" VALUES(6,2,1.79823727879161381721e+09,'paused','to time b alone');
INSERT INTO "events" VALUES(7,2,1.798237279301725626e+09,'resumed','');
INSERT INTO "events" VALUES(8,3,1.798237279301725626e+09,'paused','to time a alone');
INSERT INTO "events" VALUES(9,3,1.79823727981219387049e+09,'resumed','');
INSERT INTO "events" VALUES(10,2,1.798237281034081459e+09,'measured','beside b');
INSERT INTO "events" VALUES(11,3,1.798237281034081459e+09,'measured','beside a');
INSERT INTO "events" VALUES(12,2,1.79823728123898077006e+09,'measured','beside b');
INSERT INTO "events" VALUES(13,2,1.79823728123898077006e+09,'ended','done');
INSERT INTO "events" VALUES(14,3,1.79823728123898077006e+09,'measured','beside a');
INSERT INTO "events" VALUES(15,3,1.79823728123898077006e+09,'ended','done');
INSERT INTO "events" VALUES(16,4,1.79823728134398531908e+09,'started','alone');
INSERT INTO "events" VALUES(17,4,1.79823728186353230481e+09,'ended','failed');
INSERT INTO "events" VALUES(18,6,1.79823728186353230481e+09,'retried','exited with code 1.');
INSERT INTO "events" VALUES(19,6,1.79823728196852517134e+09,'started','alone');
INSERT INTO "events" VALUES(20,6,1.79823728249140644074e+09,'ended','failed');
INSERT INTO "events" VALUES(21,5,1.79823728249120211603e+09,'ended','failed');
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
        cancel INTEGER NOT NULL DEFAULT 0,  -- these three are a client's wishes
        hold INTEGER NOT NULL DEFAULT 0,
        move_to TEXT,                -- an address, until the job is there
        state TEXT NOT NULL DEFAULT 'queued',  -- from here on, set by the supervisor alone
        status TEXT NOT NULL DEFAULT '{}',  -- JSON Status, less its state
        history TEXT,                -- JSON History, from when it first has a partner
        memo TEXT                    -- JSON: what a new supervisor needs of a running job
    );
INSERT INTO "jobs" VALUES(1,1,'a','"python train.py --steps 200"','/project','w',3.0,200,'["SEED"]',NULL,'[]','{}',1.79823727053848433496e+09,1,0,0,0,NULL,'done','{"device": "CPU-0", "exit_code": -9, "slowdown": 1.0, "partners": [], "steps_done": 101, "wait_s": 0.35460556439647917, "run_s": 2.7526376799942227, "paused_s": 0.10782373300025938, "error": "", "queued_s": 0.35460556439647917, "projected_slowdown": 1.0, "remaining_s": 2.1929872198259757, "stopped": true, "crowded_out": false, "remaining_error": 0.13565280857229722, "stepping": true, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": []}',NULL,NULL);
INSERT INTO "jobs" VALUES(2,2,'a','"python train.py --steps 200"','/project','w',3.0,200,'["SEED"]',NULL,'[]','{}',1.79823727544310140607e+09,1,0,0,0,NULL,'done','{"device": "CPU-0", "exit_code": 0, "slowdown": 1.1149246941695132, "partners": ["b"], "steps_done": 200, "wait_s": 0.26306049340200843, "run_s": 5.448445416004688, "paused_s": 0.5101116969963186, "error": "", "queued_s": 0.26306049340200843, "projected_slowdown": 1.1149246941695132, "remaining_s": 0.0, "stopped": false, "crowded_out": false, "remaining_error": 0.08993996656510296, "stepping": true, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": []}','{"width_s":0.5,"points":[[1.3,1.0032,0.0],[2.32,1.0048,0.0],[3.35,1.0065,0.0],[3.86,1.1087,0.51],[4.37,1.1119,0.51],[5.39,1.1129,0.51],[5.71,1.1149,0.51]]}',NULL);
INSERT INTO "jobs" VALUES(3,2,'b','"python train.py --steps 200"','/project','w',3.0,200,'["SEED"]',NULL,'[]','{}',1.79823727544310140607e+09,1,0,0,0,NULL,'done','{"device": "CPU-0", "exit_code": 0, "slowdown": 1.1126048316687218, "partners": ["a"], "steps_done": 200, "wait_s": 0.26306120865774574, "run_s": 5.432633597003587, "paused_s": 0.5104684350008029, "error": "", "queued_s": 0.26306120865774574, "projected_slowdown": 1.1126048316687218, "remaining_s": 0.0, "stopped": false, "crowded_out": false, "remaining_error": 0.09095666486632785, "stepping": true, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": []}','{"width_s":0.5,"points":[[1.3,1.0042,0.0],[2.32,1.0053,0.0],[3.35,1.0069,0.0],[3.86,1.0043,0.0],[4.37,1.1119,0.51],[5.39,1.1124,0.51],[5.7,1.1126,0.51]]}',NULL);
INSERT INTO "jobs" VALUES(4,2,'flaky','"python train.py --crash-at 2"','/project','f',1.3,NULL,'[]',NULL,'[]','{"retries": 1}',1.79823728125233054156e+09,1,1,0,0,NULL,'failed','{"device": "CPU-0", "exit_code": 1, "slowdown": 1.0, "partners": [], "steps_done": 2, "wait_s": 0.09165477872738848, "run_s": 0.40932745300233364, "paused_s": 0.0, "error": "exited with code 1. Last output:\npid 25810\nloss is <NaN>", "queued_s": 0.09165477872738848, "projected_slowdown": 1.0, "remaining_s": null, "stopped": false, "crowded_out": false, "remaining_error": null, "stepping": true, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": []}',NULL,NULL);
INSERT INTO "jobs" VALUES(5,2,'dropped','"true"','/project','sha256:5bf94f0f5076d107413b',1.3,NULL,'[]',NULL,'[]','{"priority": 1, "after": ["flaky"]}',1.79823728125319290153e+09,1,0,0,0,NULL,'failed','{"device": null, "exit_code": null, "slowdown": null, "partners": [], "steps_done": 0, "wait_s": 1.2380097085624584, "run_s": null, "paused_s": 0.0, "error": "never started: it comes after flaky, which ended as failed.", "queued_s": null, "projected_slowdown": null, "remaining_s": null, "stopped": false, "crowded_out": false, "remaining_error": null, "stepping": false, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": []}',NULL,NULL);
INSERT INTO "jobs" VALUES(6,2,'flaky','"python train.py --crash-at 2"','/project','f',1.3,NULL,'[]',NULL,'[]','{"retries": 0}',1.79823728186353230481e+09,2,0,0,0,NULL,'failed','{"device": "CPU-0", "exit_code": 1, "slowdown": 1.0, "partners": [], "steps_done": 2, "wait_s": 0.10499257957417285, "run_s": 0.4119516639984795, "paused_s": 0.0, "error": "exited with code 1. Last output:\npid 25812\nloss is <NaN>", "queued_s": 0.10499257957417285, "projected_slowdown": 1.0, "remaining_s": null, "stopped": false, "crowded_out": false, "remaining_error": null, "stepping": true, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": []}',NULL,NULL);
CREATE TABLE profiles (
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        measured_at REAL NOT NULL,   -- Unix time
        profile TEXT NOT NULL,       -- JSON Profile
        outdated INTEGER NOT NULL,   -- the driver has changed since
        PRIMARY KEY (device_kind, workload)
    );
INSERT INTO "profiles" VALUES('CPU core','w',1.79823727348854637145e+09,'{"workload": "w", "device_kind": "CPU core", "steps": 51, "step_s": 0.022083960529462453, "step_std_s": 0.001554637029110777, "busy_share": 0.04828277568538194, "host_share": null, "peak_memory_mib": 13.0859375, "workers": 1, "startup_s": 0.41006164999998873, "utilisation": [[0.31, 0.098], [0.51, 0.241], [0.72, 0.048], [0.93, 0.0], [1.13, 0.048], [1.35, 0.094], [1.56, 0.048], [1.76, 0.049], [1.97, 0.049], [2.17, 0.049], [2.38, 0.048], [2.59, 0.049]], "note": "stopped early: its peak memory may lie ahead"}',0);
CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        submitted_at REAL NOT NULL,  -- Unix time
        policy TEXT NOT NULL,
        devices TEXT NOT NULL,       -- JSON list of DeviceInfo
        dry_run TEXT,                -- JSON DryRun, if the run only measures
        own_policy BLOB              -- a user's policy, pickled, until the run has ended
    );
INSERT INTO "runs" VALUES(1,1.79823727053848433496e+09,'dedicated','[{"name": "cpu:0", "address": "CPU-0", "kind": "CPU core", "note": "", "exclusive": false, "driver": "", "index": null, "beside_others": false, "machine": ""}]','{"seconds": 1, "timeout_s": 60.0, "meter": false}',NULL);
INSERT INTO "runs" VALUES(2,1.79823727544310140607e+09,'tensorshare','[{"name": "cpu:0", "address": "CPU-0", "kind": "CPU core", "note": "", "exclusive": false, "driver": "", "index": null, "beside_others": false, "machine": ""}]',NULL,NULL);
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
CREATE TABLE workloads (
        workload TEXT PRIMARY KEY,
        name TEXT NOT NULL,          -- of the latest job with this key
        family TEXT NOT NULL
    );
INSERT INTO "workloads" VALUES('w','b','w');
INSERT INTO "workloads" VALUES('f','flaky','f');
INSERT INTO "workloads" VALUES('sha256:5bf94f0f5076d107413b','dropped','true');
CREATE INDEX jobs_by_run ON jobs (run, name);
CREATE INDEX jobs_by_workload ON jobs (workload, state);
CREATE INDEX open_jobs ON jobs (id) WHERE state IN ('queued', 'running', 'suspended');
CREATE INDEX events_by_job ON events (job);
CREATE UNIQUE INDEX imports ON timings (device_kind, workload, partner_workload) WHERE job IS NULL;
COMMIT;
