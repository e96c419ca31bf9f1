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
INSERT INTO "coruns" VALUES(2,3,'CPU core','w','w',1.0,2.9252588959971035365e+00,1.00639924156991122927e+00,1.08159006721609562973e+00,0);
INSERT INTO "coruns" VALUES(3,2,'CPU core','w','w',1.0,2.7993876120017375797e+00,1.00639924156991122927e+00,1.08159006721609562973e+00,0);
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
INSERT INTO "events" VALUES(1,1,1.79822999182653546338e+09,'started','');
INSERT INTO "events" VALUES(2,1,1.79822999419307613371e+09,'profiled','');
INSERT INTO "events" VALUES(3,1,1.79822999450078248977e+09,'ended','done');
INSERT INTO "events" VALUES(4,2,1.79822999616599965098e+09,'started','beside b: both stay within their limits, even at the upper bounds');
INSERT INTO "events" VALUES(5,3,1.79822999616599965098e+09,'started','beside a: both stay within their limits, even at the upper bounds');
INSERT INTO "events" VALUES(6,3,1.79822999902332949636e+09,'paused','to time a alone');
INSERT INTO "events" VALUES(7,2,1.79822999953147125247e+09,'paused','to time b alone');
INSERT INTO "events" VALUES(8,3,1.79822999953147125247e+09,'resumed','');
INSERT INTO "events" VALUES(9,2,1.79823000004013419149e+09,'resumed','');
INSERT INTO "events" VALUES(10,2,1.79823000125867748263e+09,'measured','beside b');
INSERT INTO "events" VALUES(11,2,1.79823000125867748263e+09,'ended','done');
INSERT INTO "events" VALUES(12,3,1.79823000125867748263e+09,'measured','beside a');
INSERT INTO "events" VALUES(13,3,1.79823000136488461491e+09,'ended','done');
INSERT INTO "events" VALUES(14,4,1.79823000146789312367e+09,'started','alone');
INSERT INTO "events" VALUES(15,4,1.79823000177491664885e+09,'ended','failed');
INSERT INTO "events" VALUES(16,6,1.79823000177491664885e+09,'retried','exited with code 1.');
INSERT INTO "events" VALUES(17,6,1.79823000187980079657e+09,'started','alone');
INSERT INTO "events" VALUES(18,6,1.79823000239154386515e+09,'ended','failed');
INSERT INTO "events" VALUES(19,5,1.79823000239137816428e+09,'ended','failed');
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
        cancel INTEGER NOT NULL DEFAULT 0,  -- set by a client; the rest below by the supervisor alone
        state TEXT NOT NULL DEFAULT 'queued',
        status TEXT NOT NULL DEFAULT '{}',  -- JSON Status, less its state
        history TEXT,                -- JSON History, from when it first has a partner
        memo TEXT                    -- JSON: what a new supervisor needs of a running job
    );
INSERT INTO "jobs" VALUES(1,1,'a','"python train.py --steps 200"','/project','w',3.0,200,'["SEED"]',NULL,'[]','{}',1.7982299915939648151e+09,1,0,0,'done','{"device": "CPU-0", "exit_code": -9, "slowdown": 1.0, "partners": [], "steps_done": 105, "wait_s": 0.2325700743640482, "run_s": 2.5308169159980025, "paused_s": 0.1065858420006407, "error": "", "queued_s": 0.2325700743640482, "projected_slowdown": 1.0, "remaining_s": 2.0170560615111293, "stopped": true, "crowded_out": false}',NULL,NULL);
INSERT INTO "jobs" VALUES(2,2,'a','"python train.py --steps 200"','/project','w',3.0,200,'["SEED"]',NULL,'[]','{}',1.79822999594349646566e+09,1,0,0,'done','{"device": "CPU-0", "exit_code": 0, "slowdown": 1.1047255966058034, "partners": ["b"], "steps_done": 200, "wait_s": 0.222503162236535, "run_s": 4.991500032003387, "paused_s": 0.5086624690011377, "error": "", "queued_s": 0.222503162236535, "projected_slowdown": 1.1047255966058034, "remaining_s": 0.0, "stopped": false, "crowded_out": false}','{"width_s":0.5,"points":[[1.24,1.0014,0.0],[2.26,1.0011,0.0],[3.08,1.0005,0.0],[3.59,1.0006,0.0],[4.1,1.1054,0.51],[5.21,1.1047,0.51]]}',NULL);
INSERT INTO "jobs" VALUES(3,2,'b','"python train.py --steps 200"','/project','w',3.0,200,'["SEED"]',NULL,'[]','{}',1.79822999594349646566e+09,1,0,0,'done','{"device": "CPU-0", "exit_code": 0, "slowdown": 1.127756236367248, "partners": ["a"], "steps_done": 200, "wait_s": 0.2225036390736932, "run_s": 5.0926775930020085, "paused_s": 0.5081422539988125, "error": "", "queued_s": 0.2225036390736932, "projected_slowdown": 1.127756236367248, "remaining_s": 0.0, "stopped": false, "crowded_out": false}','{"width_s":0.5,"points":[[1.24,1.0004,0.0],[2.26,1.0003,0.0],[3.08,1.0011,0.0],[3.59,1.1197,0.51],[4.1,1.1225,0.51],[5.32,1.1278,0.51]]}',NULL);
INSERT INTO "jobs" VALUES(4,2,'flaky','"python train.py --crash-at 2"','/project','f',1.3,NULL,'[]',NULL,'[]','{"retries": 1}',1.79823000144367074965e+09,1,1,0,'failed','{"device": "CPU-0", "exit_code": 1, "slowdown": 1.0, "partners": [], "steps_done": 2, "wait_s": 0.024221986674092477, "run_s": 0.26939806700102054, "paused_s": 0.0, "error": "exited with code 1. Last output:\npid 6942\nloss is <NaN>", "queued_s": 0.024221986674092477, "projected_slowdown": 1.0, "remaining_s": null, "stopped": false, "crowded_out": false}',NULL,NULL);
INSERT INTO "jobs" VALUES(5,2,'dropped','"true"','/project','sha256:5bf94f0f5076d107413b',1.3,NULL,'[]',NULL,'[]','{"priority": 1, "after": ["flaky"]}',1.79823000144445514685e+09,1,0,0,'failed','{"device": null, "exit_code": null, "slowdown": null, "partners": [], "steps_done": 0, "wait_s": 0.9469233749696286, "run_s": null, "paused_s": 0.0, "error": "never started: it comes after flaky, which ended as failed.", "queued_s": null, "projected_slowdown": null, "remaining_s": null, "stopped": false, "crowded_out": false}',NULL,NULL);
INSERT INTO "jobs" VALUES(6,2,'flaky','"python train.py --crash-at 2"','/project','f',1.3,NULL,'[]',NULL,'[]','{"retries": 0}',1.79823000177491664885e+09,2,0,0,'failed','{"device": "CPU-0", "exit_code": 1, "slowdown": 1.0, "partners": [], "steps_done": 2, "wait_s": 0.10488308321873774, "run_s": 0.3073444319998089, "paused_s": 0.0, "error": "exited with code 1. Last output:\npid 6944\nloss is <NaN>", "queued_s": 0.10488308321873774, "projected_slowdown": 1.0, "remaining_s": null, "stopped": false, "crowded_out": false}',NULL,NULL);
CREATE TABLE profiles (
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        measured_at REAL NOT NULL,   -- Unix time
        profile TEXT NOT NULL,       -- JSON Profile
        outdated INTEGER NOT NULL,   -- the driver has changed since
        PRIMARY KEY (device_kind, workload)
    );
INSERT INTO "profiles" VALUES('CPU core','w',1.79822999419898366928e+09,'{"workload": "w", "device_kind": "CPU core", "steps": 52, "step_s": 0.02123633034618531, "step_std_s": 0.00015508811496206675, "busy_share": 0.04851342725684105, "host_share": null, "peak_memory_mib": 12.43359375, "workers": 1, "startup_s": 0.2258564909971028, "utilisation": [[0.3, 0.197], [0.51, 0.048], [0.72, 0.048], [0.92, 0.049], [1.13, 0.049], [1.34, 0.097], [1.54, 0.049], [1.75, 0.049], [1.95, 0.049], [2.16, 0.048], [2.37, 0.048]], "note": "stopped early: its peak memory may lie ahead"}',0);
CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        submitted_at REAL NOT NULL,  -- Unix time
        policy TEXT NOT NULL,
        devices TEXT NOT NULL,       -- JSON list of DeviceInfo
        dry_run TEXT,                -- JSON DryRun, if the run only measures
        own_policy BLOB              -- a user's policy, pickled, until the run has ended
    );
INSERT INTO "runs" VALUES(1,1.7982299915939648151e+09,'dedicated','[{"name": "cpu:0", "address": "CPU-0", "kind": "CPU core", "note": "", "exclusive": false, "driver": "", "index": null, "beside_others": false}]','{"seconds": 1, "timeout_s": 60.0, "meter": false}',NULL);
INSERT INTO "runs" VALUES(2,1.79822999594349646566e+09,'tensorshare','[{"name": "cpu:0", "address": "CPU-0", "kind": "CPU core", "note": "", "exclusive": false, "driver": "", "index": null, "beside_others": false}]',NULL,NULL);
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
CREATE INDEX open_jobs ON jobs (id) WHERE state IN ('queued', 'running');
CREATE INDEX events_by_job ON events (job);
CREATE UNIQUE INDEX imports ON timings (device_kind, workload, partner_workload) WHERE job IS NULL;
COMMIT;
