"""The store's tables. Changing them takes a new `PROTOCOL`, and a migration from the last released one."""

_SINCE_2 = (
    "ALTER TABLE jobs ADD COLUMN steps_learned INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE jobs ADD COLUMN digest TEXT",  # It is of the command, cwd and env, and NULL in older rows.
    """CREATE TABLE run_options (
        run INTEGER PRIMARY KEY REFERENCES runs,
        max_jobs_per_device INTEGER, -- NULL leaves the size limit to the policy
        fail_fast INTEGER NOT NULL
    )""",
    """CREATE TABLE group_runs (
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        partner_workloads TEXT NOT NULL,  -- JSON list, sorted
        slowdown REAL,               -- NULL if the job ran out of memory
        seconds REAL NOT NULL,
        outdated INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (device_kind, workload, partner_workloads)
    )""",
    # For each run and device, this has the latest passing refusal and the latest lasting one.
    """CREATE TABLE bottlenecks (
        run INTEGER NOT NULL REFERENCES runs,
        address TEXT NOT NULL,
        passing INTEGER NOT NULL,
        bottleneck TEXT NOT NULL,    -- JSON Refusal
        PRIMARY KEY (run, address, passing)
    )""",
    # This marks a job whose limit or priority a user has changed since it was queued.
    "ALTER TABLE jobs ADD COLUMN updated INTEGER NOT NULL DEFAULT 0",
    # This marks a job that was cancelled because another failed, and not by a user.
    "ALTER TABLE jobs ADD COLUMN aborted INTEGER NOT NULL DEFAULT 0",
    """CREATE TABLE drains (
        address TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        suspend INTEGER NOT NULL     -- whether its running jobs are asked to leave
    )""",
    """CREATE TABLE finishers (         -- the runs that have an on_finish command
        run INTEGER PRIMARY KEY REFERENCES runs,
        started INTEGER NOT NULL DEFAULT 0,
        error TEXT                   -- NULL until the command has ended, and empty if it succeeded
    )""",
    # The next two tables keep what must outlive deleted runs: the numbers used, and the lengths learned.
    """CREATE TABLE used_ids (
        last_job INTEGER NOT NULL,
        last_run INTEGER NOT NULL,
        last_dry_run INTEGER NOT NULL  -- Dry runs count down from -1. In version 1 they counted as runs.
    )""",
    "INSERT INTO used_ids VALUES (0, 0, 0)",
    """CREATE TABLE kept_lengths (
        job INTEGER PRIMARY KEY,
        workload TEXT NOT NULL,
        digest TEXT,
        steps INTEGER
    )""",
    "CREATE INDEX kept_lengths_by_workload ON kept_lengths (workload)",
    """CREATE TABLE whole_runs (
        id INTEGER PRIMARY KEY,
        device_kind TEXT NOT NULL,
        workload TEXT,               -- NULL once the workload has been profiled again
        scored INTEGER NOT NULL,     -- whether the run tells of the machine's drift
        run TEXT NOT NULL            -- JSON WholeRun
    )""",
    "CREATE INDEX whole_runs_by_workload ON whole_runs (device_kind, workload)",
    "CREATE INDEX scored_runs ON whole_runs (device_kind) WHERE scored",
)
_SINCE_3 = (
    # This says why a queued job waits, as the supervisor last recorded it.
    "CREATE TABLE reasons (job INTEGER PRIMARY KEY REFERENCES jobs, reason TEXT NOT NULL)",
    # In version 2, only a refusal's words told its cause.
    *(
        f"UPDATE bottlenecks SET bottleneck = json_set(bottleneck, '$.cause', '{cause}') "
        f"WHERE json_extract(bottleneck, '$.reason') LIKE '{opening}:%'"
        for opening, cause in (("memory", "memory"), ("host memory", "memory"), ("host cores", "host cores"))
    ),
)
_SINCE_4 = (
    """CREATE TABLE run_labels (
        run INTEGER PRIMARY KEY REFERENCES runs,
        name TEXT UNIQUE,
        patterns TEXT                -- JSON: the metrics' patterns that were given afterwards
    )""",
    """CREATE TABLE agents (            -- the runs that need an agent, and how to start it
        run INTEGER PRIMARY KEY REFERENCES runs,
        python TEXT NOT NULL,
        path TEXT NOT NULL           -- its PYTHONPATH
    )""",
    # This digest is the same for jobs that do the same work, however the command orders its options.
    "ALTER TABLE jobs ADD COLUMN configuration TEXT",
    # This says what the job awaits from its run's agent: a 'trial', its 'parents', or '' once it is released.
    "ALTER TABLE jobs ADD COLUMN pending TEXT",
    "ALTER TABLE jobs ADD COLUMN refusal TEXT",  # This says why the agent will never release the job.
    # In a search that prunes, this is 1 for a trial that is to end, and 0 for the others.
    "ALTER TABLE jobs ADD COLUMN prune INTEGER",
)
# The statements that lead from each earlier version to the next. Versions 2 and 3 also add optional keys to
# the JSON of statuses, memos and profiles.
MIGRATIONS: dict[int, tuple[str, ...]] = {1: _SINCE_2, 2: _SINCE_3, 3: _SINCE_4}
# This SQL condition selects the open jobs, which are those that have not ended.
OPEN = "state IN ('queued', 'running', 'suspended')"

TABLES = (
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        submitted_at REAL NOT NULL,  -- Unix time
        policy TEXT NOT NULL,
        devices TEXT NOT NULL,       -- JSON list of DeviceInfo
        dry_run TEXT,                -- JSON DryRun, if the run only measures
        own_policy BLOB              -- a user's policy, pickled, until the run has ended
    )""",
    """CREATE TABLE jobs (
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
    )""",
    "CREATE INDEX jobs_by_run ON jobs (run, name)",
    "CREATE INDEX jobs_by_workload ON jobs (workload, state)",
    f"CREATE INDEX open_jobs ON jobs (id) WHERE {OPEN}",
    # A hold says why no job may start on a device, as the supervisor last saw it.
    "CREATE TABLE holds (address TEXT PRIMARY KEY, reason TEXT NOT NULL)",
    "CREATE TABLE drivers (device_kind TEXT PRIMARY KEY, driver TEXT NOT NULL)",
    """CREATE TABLE clashes (           -- pairs of which one ran out of memory
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        partner_workload TEXT NOT NULL,
        PRIMARY KEY (device_kind, workload, partner_workload)
    )""",
    """CREATE TABLE events (
        id INTEGER PRIMARY KEY,
        job INTEGER NOT NULL REFERENCES jobs,
        at REAL NOT NULL,            -- Unix time
        kind TEXT NOT NULL,
        detail TEXT NOT NULL
    )""",
    "CREATE INDEX events_by_job ON events (job)",
    """CREATE TABLE profiles (
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        measured_at REAL NOT NULL,   -- Unix time
        profile TEXT NOT NULL,       -- JSON Profile
        outdated INTEGER NOT NULL,   -- the driver has changed since
        PRIMARY KEY (device_kind, workload)
    )""",
    """CREATE TABLE coruns (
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
    )""",
    """CREATE TABLE timings (
        id INTEGER PRIMARY KEY,
        job INTEGER REFERENCES jobs, -- the meter; NULL if imported
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        partner_workload TEXT NOT NULL,
        slowdown REAL NOT NULL,
        seconds REAL,
        outdated INTEGER NOT NULL DEFAULT 0
    )""",
    "CREATE UNIQUE INDEX imports ON timings (device_kind, workload, partner_workload) WHERE job IS NULL",
    """CREATE TABLE workloads (
        workload TEXT PRIMARY KEY,
        name TEXT NOT NULL,          -- of the latest job with this key
        family TEXT NOT NULL
    )""",
    """CREATE TABLE imported (
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        origin TEXT NOT NULL,        -- the device that the table named
        figures TEXT NOT NULL,       -- JSON: the job's row of a solo table
        PRIMARY KEY (device_kind, workload)
    )""",
    # This table is a cache. Clients fit the model, so that the supervisor need not load its library.
    """CREATE TABLE estimates (
        device_kind TEXT NOT NULL,
        workload TEXT NOT NULL,
        partner_workload TEXT NOT NULL,
        slowdown REAL,
        upper REAL,
        source TEXT NOT NULL,
        basis TEXT NOT NULL,
        PRIMARY KEY (device_kind, workload, partner_workload)
    )""",
    *_SINCE_2,
    *_SINCE_3,
    *_SINCE_4,
)
