/* Decides which file a job gets for a path.
 *
 * - The first job that writes a file claims it, and uses the real path.
 * - A job that writes a file which a running job has claimed gets a private version. So does one whose
 *   turn would have come before the holder's, since the last job's version is to stay at the real path.
 *   Any other job takes the claim over, and the ended holder's version moves into that job's output folder.
 * - A job reads its own version. With none, it waits until the holder has finished the file: one from
 *   before the holder's first step is finished by that step or by being read back, and any other by its end.
 * - A file that no job has written is read from the snapshot, if that has it.
 * - Files that are appended to, edited in place or read under a lock are meant to be shared, and are.
 */
#include "isolation.h"

#define W_OK 2

static __thread Key last_read; /* This is the key of the last file of another job that this thread read. */

static bool has_mark(const char *kind, const char *name) {
    Path path;
    return mode_of(format(path, "%s/%ld/%s%s", job.claims, job.number, kind, name));
}

/* Tell whether this job comes `after` another. */
static bool follows(long holder) {
    Path number;
    return has_mark("after/", format(number, "%ld", holder));
}

/* Find the version of the latest job that this one comes after, if another job's is at the real path. */
static bool parents_version(struct place *place, struct claim claim) {
    if (!is_theirs(claim) || follows(claim.holder)) return false;
    for (int index = 0;; index++) {
        Path path;
        char versions[LONGEST];
        if (!read_link(format(path, "%s/%ld/parents/%d", job.claims, job.number, index), versions, LONGEST))
            return false;
        if (!version_of(versions, place->key, place->elsewhere)) continue;
        place->file = place->elsewhere;
        return true;
    }
}

/* Record that the job has loaded a file of code or configuration, so that a named run can tell if it changes. */
static void record_loaded(const char *name) {
    Path path;
    Key key;
    key_of(name, key);
    syscall(SYS_symlinkat, name, AT_FDCWD, format(path, "%s/loaded/%s", job.versions, key));
}

static bool is_source(const char *name) {
    const char *suffix = strrchr(name, '.');
    return suffix && !strcmp(suffix, ".py");
}

static void enter_to_read(struct place *place, enum intent intent) {
    Path path;
    struct claim claim = settled_claim(place);
    if (parents_version(place, claim)) return;
    bool is_copied =
        !claim.state && intent != ALTER && in_snapshot(place->name, place->key, place->elsewhere);
    bool is_copied_file = is_copied && !is_folder(place->elsewhere);
    if (intent == READ && (is_copied_file || is_source(place->name))) record_loaded(place->name);
    if (is_copied_file) {
        place->file = place->elsewhere;
        return;
    }
    if (is_copied) make_parents(format(path, "%s/", place->name)); /* The user may have deleted the folder. */
    unsigned mode = mode_of(place->name);
    if (intent != ALTER && !mode) {
        await_turn_to_look(place, LOOK);
        mode = mode_of(place->name);
        claim = claim_on(place->name, place->key);
    }
    if (is_theirs(claim) && IS_FOLDER(mode)) /* Its maker must not remove it now. */
        syscall(SYS_symlinkat, place->key, AT_FDCWD, format(path, "%s/%s.used", job.claims, place->key));
    if (intent != READ) return;
    if (claim.state || !mode) await_writer(place);
    if (IS_FOLDER(mode)) await_turn_to_look(place, READ);
    if (!claim.state && mode) return;
    claim = claim_for_reading(place);
    if (claim.holder == job.number && claim.state == SET_UP && take_lock(place)) {
        claim = claim_for_reading(place);
        if (claim.holder == job.number && claim.state == SET_UP)
            set_claim(place->name, place->key, READ_BACK);
    } else if (is_theirs(claim)) {
        strcpy(last_read, place->key);
        format(path, "%s/%ld/read-%s", job.claims, job.number, place->key);
        if (!claim.running && claim.holder > job.number) syscall(SYS_symlinkat, place->key, AT_FDCWD, path);
    }
    drop_lock(place); /* Opening a named pipe may block. */
}

/* A job that fills a folder before its first step may be making a data set, so it claims the folder too. */
static void claim_folder_of(const char *name) {
    char folder[LONGEST];
    Path copy;
    Key key;
    struct claim claim = claim_above(name, folder, key);
    if (claim.running ? claim.holder != job.number : !*folder) return;
    bool is_of_code = !strcmp(folder, job.cwd) || below(job.cwd, folder) || in_snapshot(folder, key, copy);
    if (claim.running || !(is_of_code || mode_of(folder) & 01000)) set_claim(folder, key, SET_UP);
}

static void claim_for_self(struct place *place, enum state state) {
    set_claim(place->name, place->key, state);
    if (own_state() == SET_UP) claim_folder_of(place->name);
}

/* Tell whether the holder's version is to stay at the real path, whatever this job writes. */
static bool outranks(struct claim claim, const struct place *place) {
    return claim.running ||
           (claim.holder > job.number && !has_mark("read-", place->key) && !follows(claim.holder));
}

/* Clear the real path of an ended job's version, and record whose that was. */
static void take_over(struct place *place, struct claim claim, enum intent intent) {
    Path path, text;
    /* What is removed may be a large data set, which is not worth a copy on another disk. */
    bool is_moved = keep_version(place, claim.holder, intent != REMOVE || claim.state == TRAINING);
    format(text, "%c%ld", is_moved ? 'M' : '-', claim.holder);
    set_link(text, format(path, "%s/before/%s", job.versions, place->key));
    record(place->name, place->key, own_state());
    syscall(SYS_unlinkat, AT_FDCWD, place->name, 0);
}

static void enter_to_write(struct place *place, enum intent intent) {
    Path path, copy;
    if (intent == EDIT || intent == APPEND || intent == MOVE) {
        if (parents_version(place, claim_on(place->name, place->key))) {
            strcpy(copy, place->elsewhere);
            make_private(place);
            record(place->name, place->key, own_state());
            copy_file(copy, place->file);
            return;
        }
    }
    bool is_locked = take_lock(place), is_there = mode_of(place->name);
    bool is_copied = in_snapshot(place->name, place->key, copy), removes = intent >= MOVE;
    if (is_copied && !(intent == CREATE && is_there))
        set_link(place->key, format(path, "%s/%s.changed", job.claims, place->key));
    if (!is_there && *job.snapshot && !removes) { /* The user may have deleted a folder since the snapshot. */
        *strrchr(format(path, "%s%s", job.snapshot, place->name), '/') = 0;
        if (mode_of(path)) make_parents(place->name);
    }
    if (is_there && (intent == CREATE || !is_file(place->name))) {
        drop_lock(place); /* Opening a named pipe may block. */
        return;
    }
    struct claim claim = is_there ? claim_on(place->name, place->key) : (struct claim){0};
    place->is_gone = intent == REMOVE && is_copied && !is_there;
    if (intent == EDIT || claim.state == SHARED || (removes && !is_theirs(claim))) return;
    if (intent == APPEND) {
        if (is_theirs(claim)) drop_claim(place->key);
        else if (!is_there || claim.state == READ_BACK) claim_for_self(place, SET_UP);
    } else if (is_there && !removes && syscall(SYS_faccessat, AT_FDCWD, place->name, W_OK) &&
               errno == EACCES) {
        return; /* The call is to fail, as it would in turn. */
    } else if (is_theirs(claim) && claim.running && !strcmp(last_read, place->key) && holds_a_lock()) {
        set_claim(place->name, place->key, SHARED);
    } else if (is_theirs(claim) && (outranks(claim, place) || !is_locked)) {
        if (claim.running) /* The holder may end first, and is to keep its version then too. */
            syscall(SYS_symlinkat, "0", AT_FDCWD, format(path, "%s/%s.next", job.claims, place->key));
        make_private(place);
        record(place->name, place->key, own_state());
        if (intent == MOVE) copy_file(place->name, place->file);
        place->is_gone = intent == REMOVE;
    } else if (intent != MOVE) {
        if (is_theirs(claim)) take_over(place, claim, intent);
        if (intent == REMOVE) place->is_gone = true;
        else claim_for_self(place, own_state());
    }
}

/* Keep compiled modules with the snapshot. Python would take those of an edited file for this one's. */
static void enter_bytecode(struct place *place) {
    const char *cache = strstr(place->name, BYTECODE);
    if (cache && *job.snapshot &&
        mode_of(format(place->elsewhere, "%s%.*s", job.snapshot, (int)(cache - place->name), place->name)))
        place->file = format(place->elsewhere, "%s%s", job.snapshot, place->name);
}

/* Tell whether a compiled module is the user's own. Python reads it in place of its source. */
static bool is_users_bytecode(const char *name) {
    Path folder;
    strstr(format(folder, "%s", name), BYTECODE)[1] = 0;
    return !is_exempt(folder);
}

/* Return the path that a call is to use in place of its own. `leave` must follow the call. */
const char *enter(struct place *place, int at, const char *path, bool follow, enum intent intent) {
    int error = errno;
    bool is_moved = false;
    place->lock = -1, place->is_private = place->is_gone = false;
    bool is_found = find_name(at, path, follow, intent, place->name, &is_moved);
    place->file = is_moved ? place->name : path;
    if (is_found && (is_exempt(place->name) || strstr(place->name, BYTECODE))) {
        if (is_moved) place->file = strcpy(place->elsewhere, place->name);
        if (intent == READ && strstr(place->name, BYTECODE) && is_users_bytecode(place->name))
            record_loaded(place->name);
        enter_bytecode(place);
        *place->name = 0;
    } else if (is_found) {
        key_of(place->name, place->key);
        if (version_of(job.versions, place->key, place->elsewhere)) {
            place->file = place->elsewhere, place->is_private = true;
            if (intent == REPLACE || intent == CREATE) record(place->name, place->key, own_state());
        } else {
            (intent < EDIT ? enter_to_read : enter_to_write)(place, intent);
        }
    } else {
        *place->name = 0, place->file = path;
    }
    errno = error;
    return place->file;
}

long leave(struct place *place, long result) {
    int error = errno;
    if (place->lock >= 0 && !mode_of(place->name)) drop_claim(place->key);
    drop_lock(place);
    errno = error;
    return result;
}

int remove_file(int at, const char *path) {
    struct place place;
    const char *file = enter(&place, at, path, false, REMOVE);
    return leave(&place, place.is_gone ? 0 : syscall(SYS_unlinkat, at, file, 0));
}

static bool leads_into_cache(int at, const char *path) {
    char name[LONGEST];
    bool is_moved = false;
    return find_name(at, path, false, ALTER, name, &is_moved) && is_in_cache(name);
}

int rename_file(int old_at, const char *old, int new_at, const char *new) {
    struct place from, to;
    const char *source = enter(&from, old_at, old, false, MOVE);
    const char *target = enter(&to, new_at, new, false, leads_into_cache(new_at, new) ? ALTER : REPLACE);
    long result = syscall(SYS_renameat, old_at, source, new_at, target);
    if (result && errno == EXDEV && *from.name && *to.name && (from.is_private || to.is_private)) {
        source = from.is_private ? source : from.name;
        result =
            copy_file(source, to.is_private ? target : to.name) ?: syscall(SYS_unlinkat, AT_FDCWD, source, 0);
    }
    return leave(&from, leave(&to, result));
}
