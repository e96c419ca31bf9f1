/* Makes a job wait before it reads what another is still writing, or is about to make. */
#include "isolation.h"

#include <stdlib.h>
#include <time.h>

#define POLL_NS 20000000
#define GRACE_S 0.5 /* A job that has looked at a path in order to write there has this long to do so. */
#define LONGEST_CYCLE 64
#define MOST_TURNS 20

/* Return the claim on the nearest folder above a name that exists, whose name and key it also writes. */
struct claim claim_above(const char *name, char *folder, Key key) {
    strcpy(folder, name);
    do *strrchr(folder, '/') = 0;
    while (*folder && !mode_of(folder));
    key_of(folder, key);
    return *folder ? claim_on(folder, key) : (struct claim){0};
}

/* Return the claim on a path for a reader. While a job takes the path over, its claim only looks lapsed. */
struct claim settled_claim(struct place *place) {
    struct claim claim = claim_on(place->name, place->key);
    if (claim.state || !claim.at || place->lock >= 0) return claim;
    take_lock(place);
    claim = claim_on(place->name, place->key);
    drop_lock(place);
    return claim;
}

/* Return the claim that decides whether a name can be read. A missing file may be one of a data set's. */
struct claim claim_for_reading(struct place *place) {
    struct claim claim = settled_claim(place);
    if (claim.state || mode_of(place->name)) return claim;
    char folder[LONGEST];
    Key key;
    return claim_above(place->name, folder, key);
}

/* Tell whether the holder cannot go on while this job waits: it is idle, or it waits for this job itself. */
static bool would_deadlock(long holder) {
    Path path;
    char next[32];
    if (mode_of(format(path, "%s/%ld/idle", job.claims, holder))) return true;
    for (int step = 0; step < LONGEST_CYCLE && holder != job.number; step++, holder = atol(next))
        if (!read_link(format(path, "%s/%ld/waits-for", job.claims, holder), next, sizeof next)) return false;
    return true;
}

/* Those who have waited for a file read it one by one, since each may be about to update it. */
static bool takes_turn(struct place *place, struct claim claim, bool has_waited) {
    Path path, own;
    char reader[32];
    if (has_waited) take_lock(place);
    format(path, "%s/%s.turn", job.claims, place->key);
    bool is_free = !read_link(path, reader, sizeof reader) || atol(reader) == job.number ||
                   now() > changed_at(path) + GRACE_S;
    if (has_waited && is_free) {
        is_free = claim_on(place->name, place->key).holder == claim.holder;
        if (is_free) set_link(format(own, "%ld", job.number), path);
    }
    drop_lock(place);
    return is_free;
}

static bool is_finished(struct claim claim) {
    if (claim.state == TRAINING) return false;
    return (claim.state == READ_BACK && now() > claim.at + GRACE_S) || has_stepped(claim.holder);
}

/* Wait until another job has finished the file that this one is about to read. */
void await_writer(struct place *place) {
    Path path, text;
    bool has_waited = false, has_told = false;
    for (struct claim claim; is_theirs(claim = claim_for_reading(place)); has_waited = true) {
        if (!claim.running) {
            if (!is_file(place->name) || takes_turn(place, claim, has_waited)) break;
        } else if (is_finished(claim) || mode_of(format(path, "%s/requests", job.folder))) {
            break; /* A service, which has that folder, must never stand still. */
        } else if (holds_a_lock()) {
            if (is_file(place->name)) set_claim(place->name, place->key, SHARED);
            break;
        } else if (would_deadlock(claim.holder)) {
            note("read %s unfinished, since the job that was writing it could not go on", place->name);
            break;
        } else {
            if (!has_told && claim.state != READ_BACK) {
                note("waited for %s, which another job was writing", place->name);
                has_told = true;
            }
            set_link(format(text, "%ld", claim.holder),
                     format(path, "%s/%ld/waits-for", job.claims, job.number));
            set_link(place->name, format(path, "%s/%ld/job/wanted", job.claims, claim.holder));
        }
        nanosleep(&(struct timespec){0, POLL_NS}, NULL);
    }
    if (has_waited)
        syscall(SYS_unlinkat, AT_FDCWD, format(path, "%s/%ld/waits-for", job.claims, job.number), 0);
}

/* Let jobs that are starting up look one by one for a missing file, or into a folder.
 *
 * What a script finds often decides what it makes next: a download, or the next free `version_3`.
 */
void await_turn_to_look(struct place *place, enum intent intent) {
    static int turns;
    Path path, text;
    const char *inside = below(place->name, job.cwd);
    /* Hidden names, `__init__` and folders of code are what Python looks for as it starts. */
    if (turns >= MOST_TURNS || !inside || strstr(inside - 1, "/.") || strstr(inside - 1, "/_")) return;
    if (has_stepped(job.number) || has_python(format(path, "%s%s", job.snapshot, place->name))) return;
    format(path, "%s/%ld/looked-%d-%s", job.claims, job.number, intent, place->key);
    if (syscall(SYS_symlinkat, place->key, AT_FDCWD, path)) return; /* A script may poll for a file. */
    turns++;
    format(path, "%s/%s.look", job.claims, place->key);
    for (bool is_free = false; !is_free;) {
        take_lock(place);
        bool is_theirs = read_link(path, text, sizeof text) && atol(text) != job.number;
        double looked = changed_at(path);
        is_free = !is_theirs || now() > looked + GRACE_S || changed_at(place->name) > looked;
        if (is_free && (intent == READ || !mode_of(place->name)))
            set_link(format(text, "%ld", job.number), path);
        drop_lock(place);
        if (!is_free) nanosleep(&(struct timespec){0, POLL_NS}, NULL);
    }
}
