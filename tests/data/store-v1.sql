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
INSERT INTO "coruns" VALUES(2,3,'CPU core','w','w',1.00314267129966894209e+00,2.85196697499486617743e+00,1.00756544712732454271e+00,1.0805803982256185769e+00,0);
INSERT INTO "coruns" VALUES(3,2,'CPU core','w','w',1.0,2.80195176999404793605e+00,1.00756544712732454271e+00,1.0805803982256185769e+00,0);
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
INSERT INTO "events" VALUES(1,1,1.79823736583422756196e+09,'started','');
INSERT INTO "events" VALUES(2,1,1.79823736820748686796e+09,'profiled','');
INSERT INTO "events" VALUES(3,1,1.79823736851802396777e+09,'ended','done');
INSERT INTO "events" VALUES(4,2,1.79823737066163086891e+09,'started','beside b: both stay within their limits, even at the upper bounds');
INSERT INTO "events" VALUES(5,3,1.79823737066163086891e+09,'started','beside a: both stay within their limits, even at the upper bounds');
INSERT INTO "events" VALUES(6,3,1.79823737385137104988e+09,'paused','to time a alone');
INSERT INTO "events" VALUES(7,2,1.79823737436206912993e+09,'paused','to time b alone');
INSERT INTO "events" VALUES(8,3,1.79823737436206912993e+09,'resumed','');
INSERT INTO "events" VALUES(9,2,1.79823737487253594398e+09,'resumed','');
INSERT INTO "events" VALUES(10,2,1.7982373760006422997e+09,'measured','beside b');
INSERT INTO "events" VALUES(11,2,1.7982373760006422997e+09,'ended','done');
INSERT INTO "events" VALUES(12,3,1.7982373760006422997e+09,'measured','beside a');
INSERT INTO "events" VALUES(13,3,1.79823737611914896963e+09,'ended','done');
INSERT INTO "events" VALUES(14,4,1.7982373762231628895e+09,'started','alone');
INSERT INTO "events" VALUES(15,4,1.79823737674458599094e+09,'ended','failed');
INSERT INTO "events" VALUES(16,6,1.79823737674458599094e+09,'retried','exited with code 1.');
INSERT INTO "events" VALUES(17,6,1.79823737685014557836e+09,'started','alone');
INSERT INTO "events" VALUES(18,6,1.79823737736951851842e+09,'ended','failed');
INSERT INTO "events" VALUES(19,5,1.79823737736931610104e+09,'ended','failed');
INSERT INTO "events" VALUES(20,7,1.79823737757649588587e+09,'started','');
INSERT INTO "events" VALUES(21,7,1.7982373796991934777e+09,'ended','done');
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
INSERT INTO "jobs" VALUES(1,1,'a','"python train.py --steps 200"','/project','w',3.0,200,'["SEED"]',NULL,'[]','{}',1.79823736543299818042e+09,1,0,0,0,NULL,'done','{"device": "CPU-0", "exit_code": -9, "slowdown": 1.0, "partners": [], "steps_done": 101, "wait_s": 0.40122901011636714, "run_s": 2.538806577998912, "paused_s": 0.10926650899637025, "error": "", "queued_s": 0.40122901011636714, "projected_slowdown": 1.0, "remaining_s": 2.0997069550120453, "stopped": true, "crowded_out": false, "remaining_error": 0.1483279402118406, "stepping": true, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": [], "serving": null, "energy_j": null}',NULL,NULL);
INSERT INTO "jobs" VALUES(2,2,'a','"python train.py --steps 200"','/project','w',3.0,200,'["SEED"]',NULL,'[]','{}',1.79823737026078772542e+09,1,0,0,0,NULL,'done','{"device": "CPU-0", "exit_code": 0, "slowdown": 1.1091802546267975, "partners": ["b"], "steps_done": 200, "wait_s": 0.40084391447453527, "run_s": 5.23187502699875, "paused_s": 0.5104667830019025, "error": "", "queued_s": 0.40084391447453527, "projected_slowdown": 1.1091802546267975, "remaining_s": 0.0, "stopped": false, "crowded_out": false, "remaining_error": 0.09039870971281375, "stepping": true, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": [], "serving": null, "energy_j": null}','{"width_s":0.5,"points":[[1.44,1.0022,0.0],[2.46,1.0026,0.0],[3.49,1.0044,0.0],[3.59,1.0034,0.0],[4.1,1.0031,0.0],[4.61,1.1083,0.51],[5.63,1.1092,0.51]]}',NULL);
INSERT INTO "jobs" VALUES(3,2,'b','"python train.py --steps 200"','/project','w',3.0,200,'["SEED"]',NULL,'[]','{}',1.79823737026078772542e+09,1,0,0,0,NULL,'done','{"device": "CPU-0", "exit_code": 0, "slowdown": 1.1145042136892158, "partners": ["a"], "steps_done": 200, "wait_s": 0.40084391447453527, "run_s": 5.33901124199474, "paused_s": 0.5106980860000476, "error": "", "queued_s": 0.40084391447453527, "projected_slowdown": 1.1145042136892158, "remaining_s": 0.0, "stopped": false, "crowded_out": false, "remaining_error": 0.09019113100437681, "stepping": true, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": [], "serving": null, "energy_j": null}','{"width_s":0.5,"points":[[1.44,1.0014,0.0],[2.46,1.0019,0.0],[3.49,1.0009,0.0],[3.59,1.0012,0.0],[4.1,1.1076,0.51],[4.61,1.109,0.51],[5.74,1.1145,0.51]]}',NULL);
INSERT INTO "jobs" VALUES(4,2,'flaky','"python train.py --crash-at 2"','/project','f',1.3,NULL,'[]',NULL,'[]','{"retries": 1}',1.79823737619604444499e+09,1,1,0,0,NULL,'failed','{"device": "CPU-0", "exit_code": 1, "slowdown": 1.0, "partners": [], "steps_done": 2, "wait_s": 0.027117714045743924, "run_s": 0.3879556780011626, "paused_s": 0.0, "error": "exited with code 1. Last output:\npid 26096\nloss is <NaN>", "queued_s": 0.027117714045743924, "projected_slowdown": 1.0, "remaining_s": null, "stopped": false, "crowded_out": false, "remaining_error": null, "stepping": true, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": [], "serving": null, "energy_j": null}',NULL,NULL);
INSERT INTO "jobs" VALUES(5,2,'dropped','"true"','/project','sha256:1b4fd96b5831fb774551',1.3,NULL,'[]',NULL,'[]','{"priority": 1, "after": ["flaky"]}',1.79823737619709706305e+09,1,0,0,0,NULL,'failed','{"device": null, "exit_code": null, "slowdown": null, "partners": [], "steps_done": 0, "wait_s": 1.172219130276062, "run_s": null, "paused_s": 0.0, "error": "never started: it comes after flaky, which ended as failed.", "queued_s": null, "projected_slowdown": null, "remaining_s": null, "stopped": false, "crowded_out": false, "remaining_error": null, "stepping": false, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": [], "serving": null, "energy_j": null}',NULL,NULL);
INSERT INTO "jobs" VALUES(6,2,'flaky','"python train.py --crash-at 2"','/project','f',1.3,NULL,'[]',NULL,'[]','{"retries": 0}',1.79823737674458599094e+09,2,0,0,0,NULL,'failed','{"device": "CPU-0", "exit_code": 1, "slowdown": 1.0, "partners": [], "steps_done": 2, "wait_s": 0.10555972101428779, "run_s": 0.38444163899839623, "paused_s": 0.0, "error": "exited with code 1. Last output:\npid 26098\nloss is <NaN>", "queued_s": 0.10555972101428779, "projected_slowdown": 1.0, "remaining_s": null, "stopped": false, "crowded_out": false, "remaining_error": null, "stepping": true, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": [], "serving": null, "energy_j": null}',NULL,NULL);
INSERT INTO "jobs" VALUES(7,3,'api','"python serve.py"','/project','sha256:aac3f6267d6a7b278611',9e999,NULL,'[]',NULL,'[]','{"objective": {"latency_s": 1.0, "percentile": 95.0, "window_s": 0.5, "metrics_url": null, "metric": null, "split": null, "mps": false}}',1.79823737751107621193e+09,1,0,0,0,NULL,'done','{"device": "CPU-0", "exit_code": 0, "slowdown": null, "partners": [], "steps_done": 0, "wait_s": 0.06541989299148554, "run_s": 1.926455769003951, "paused_s": 0.0, "error": "", "queued_s": 0.06541989299148554, "projected_slowdown": null, "remaining_s": null, "stopped": false, "crowded_out": false, "remaining_error": null, "stepping": false, "suspends_by": "", "suspensions": 0, "suspended_s": 0.0, "stays": [], "serving": {"windows": 2, "met": 2, "requests": 40, "missed_alone": 0, "latency_s": 0.010365553311392123, "evidence": [true, true], "thread_pct": 100, "note": "", "recent": [[1.18, 21, 0.010366574659389137, 0.0, true, 1], [1.99, 19, 0.010364424453079632, 0.0, true, 1]], "merging": 1}, "energy_j": null}',NULL,NULL);
CREATE TABLE profiles (
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        measured_at REAL NOT NULL,   -- Unix time
        profile TEXT NOT NULL,       -- JSON Profile
        outdated INTEGER NOT NULL,   -- the driver has changed since
        PRIMARY KEY (device_kind, workload)
    );
INSERT INTO "profiles" VALUES('CPU core','w',1.7982373682160408497e+09,'{"workload": "w", "device_kind": "CPU core", "steps": 48, "step_s": 0.021214777395774338, "step_std_s": 5.0875989188362735e-05, "busy_share": 0.058040532582791134, "host_share": null, "peak_memory_mib": 13.12109375, "workers": 1, "startup_s": 0.3182581159999245, "utilisation": [[0.31, 0.229], [0.51, 0.096], [0.72, 0.0], [0.93, 0.048], [1.13, 0.097], [1.34, 0.048], [1.55, 0.049], [1.75, 0.096], [1.96, 0.0], [2.17, 0.048], [2.37, 0.097]], "note": "stopped early: its peak memory may lie ahead"}',0);
CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        submitted_at REAL NOT NULL,  -- Unix time
        policy TEXT NOT NULL,
        devices TEXT NOT NULL,       -- JSON list of DeviceInfo
        dry_run TEXT,                -- JSON DryRun, if the run only measures
        own_policy BLOB              -- a user's policy, pickled, until the run has ended
    );
INSERT INTO "runs" VALUES(1,1.79823736543299818042e+09,'dedicated','[{"name": "cpu:0", "address": "CPU-0", "kind": "CPU core", "note": "", "exclusive": false, "driver": "", "index": null, "beside_others": false, "machine": ""}]','{"seconds": 1, "timeout_s": 60.0, "meter": false}',NULL);
INSERT INTO "runs" VALUES(2,1.79823737026078772542e+09,'tensorshare','[{"name": "cpu:0", "address": "CPU-0", "kind": "CPU core", "note": "", "exclusive": false, "driver": "", "index": null, "beside_others": false, "machine": ""}]',NULL,NULL);
INSERT INTO "runs" VALUES(3,1.79823737751107621193e+09,'tensorshare','[{"name": "cpu:0", "address": "CPU-0", "kind": "CPU core", "note": "", "exclusive": false, "driver": "", "index": null, "beside_others": false, "machine": ""}]',NULL,NULL);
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
INSERT INTO "workloads" VALUES('sha256:1b4fd96b5831fb774551','dropped','true');
INSERT INTO "workloads" VALUES('sha256:aac3f6267d6a7b278611','api','python serve.py');
CREATE INDEX jobs_by_run ON jobs (run, name);
CREATE INDEX jobs_by_workload ON jobs (workload, state);
CREATE INDEX open_jobs ON jobs (id) WHERE state IN ('queued', 'running', 'suspended');
CREATE INDEX events_by_job ON events (job);
CREATE UNIQUE INDEX imports ON timings (device_kind, workload, partner_workload) WHERE job IS NULL;
COMMIT;
