/* Lists, makes, removes and renames folders as a job sees them. Jobs share the folders themselves. */
#include "isolation.h"

#include <dirent.h>
#include <stdlib.h>

#define MOST_LISTINGS 256
#define NO_REPLACE 1

__thread Key last_missing; /* This is the key of the last path that this thread looked for in vain. */

/* A folder's listing has its real entries, then the job's private ones, and then the snapshot's. */
struct listing {
    enum { REAL_ENTRIES, PRIVATE_ENTRIES, COPIED_ENTRIES, NO_MORE } stage;
    DIR *more;
    char name[LONGEST];
};

/* This has the open listings that may differ from their real folders. */
static struct {
    DIR *stream;
    struct listing *listing;
} open_listings[MOST_LISTINGS];

static struct listing **listing_of(void *stream) {
    for (int slot = 0; *job.claims && slot < MOST_LISTINGS; slot++)
        if (open_listings[slot].stream == stream) return &open_listings[slot].listing;
    return NULL;
}

static DIR *open_stream(long descriptor) {
    return descriptor < 0 ? NULL : (DIR *)REAL(fdopendir)(descriptor, 0, 0, 0, 0);
}

static struct dirent *read_stream(DIR *stream) {
    return (struct dirent *)REAL(readdir)((long)stream, 0, 0, 0, 0);
}

static int close_stream(DIR *stream) { return REAL(closedir)((long)stream, 0, 0, 0, 0); }

static long open_folder(const char *path) {
    return syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static const char *source_of(const struct listing *listing, int stage, char *path) {
    if (stage == PRIVATE_ENTRIES) return format(path, "%s/own%s", job.versions, listing->name);
    return *job.snapshot ? format(path, "%s%s", job.snapshot, listing->name) : "";
}

/* Begin to list the folder of a descriptor. `name` is the folder's, or "" if it is left alone. */
void *open_listing(int descriptor, const char *name) {
    DIR *stream = open_stream(descriptor);
    struct listing *listing = stream && *name ? calloc(1, sizeof *listing) : NULL;
    if (!listing) return stream;
    Path path;
    int error = errno;
    strcpy(listing->name, name);
    if (mode_of(source_of(listing, PRIVATE_ENTRIES, path)) ||
        mode_of(source_of(listing, COPIED_ENTRIES, path)))
        for (int slot = 0; listing && slot < MOST_LISTINGS; slot++)
            if (__sync_bool_compare_and_swap(&open_listings[slot].stream, NULL, stream))
                open_listings[slot].listing = listing, listing = NULL;
    free(listing);
    errno = error;
    return stream;
}

static bool is_dots(const char *name) { return !strcmp(name, ".") || !strcmp(name, ".."); }

static bool is_listed(const struct listing *listing, const char *entry) {
    Path name, file;
    Key key;
    key_of(format(name, "%s/%s", listing->name[1] ? listing->name : "", entry), key);
    if (listing->stage != REAL_ENTRIES && mode_of(name)) return false;
    if (version_of(job.versions, key, file)) return listing->stage != COPIED_ENTRIES && mode_of(file);
    if (listing->stage != COPIED_ENTRIES) return listing->stage == REAL_ENTRIES;
    return strcmp(entry, "__pycache__") && in_snapshot(name, key, file);
}

void *next_entry(void *stream) {
    struct listing **found = listing_of(stream), *listing = found ? *found : NULL;
    if (!listing) return read_stream(stream);
    for (int error = errno; listing->stage != NO_MORE; errno = error) {
        Path path;
        DIR *source = listing->stage == REAL_ENTRIES ? stream : listing->more;
        errno = 0;
        struct dirent *entry = source ? read_stream(source) : NULL;
        if (!entry && errno) return NULL;
        if (entry && is_listed(listing, entry->d_name)) {
            errno = error;
            return entry;
        }
        if (entry) continue;
        if (listing->more) close_stream(listing->more);
        bool is_over = ++listing->stage == NO_MORE;
        listing->more = is_over ? NULL : open_stream(open_folder(source_of(listing, listing->stage, path)));
    }
    return NULL;
}

void rewind_listing(void *stream) {
    struct listing **found = listing_of(stream);
    if (found && *found) {
        if ((*found)->more) close_stream((*found)->more);
        (*found)->stage = REAL_ENTRIES, (*found)->more = NULL;
    }
    REAL(rewinddir)((long)stream, 0, 0, 0, 0);
}

int close_listing(void *stream) {
    for (int slot = 0; stream && *job.claims && slot < MOST_LISTINGS; slot++) {
        if (open_listings[slot].stream != stream) continue;
        rewind_listing(stream);
        free(open_listings[slot].listing);
        open_listings[slot].listing = NULL;
        __atomic_store_n(&open_listings[slot].stream, NULL, __ATOMIC_RELEASE);
    }
    return close_stream(stream);
}

static bool is_empty(const char *name) {
    struct dirent *entry = NULL;
    void *listing = open_listing(open_folder(name), name);
    while (listing && (entry = next_entry(listing)) && is_dots(entry->d_name)) continue;
    if (listing) close_listing(listing);
    return !entry;
}

/* Tell whether another job may yet write into a folder. */
static bool is_in_use(const struct place *place) {
    Path path;
    struct claim claim = claim_on(place->name, place->key);
    return claim.running && (is_theirs(claim) || mode_of(format(path, "%s/%s.used", job.claims, place->key)));
}

int make_folder(int at, const char *path, unsigned mode) {
    struct place place;
    Path mark;
    enter(&place, at, path, false, CREATE);
    if (place.is_private && !mode_of(place.file)) { /* This job has removed the folder, for itself alone. */
        syscall(SYS_unlinkat, AT_FDCWD, format(mark, "%s/private/%s", job.versions, place.key), 0);
        make_parents(
            format(mark, "%s/", place.file)); /* Listings hide what it removed only if this exists. */
        return is_folder(place.name) ? 0 : make_folder(at, path, mode);
    }
    long result = syscall(SYS_mkdirat, at, place.file, mode);
    int error = errno;
    if (*place.name && !result) set_claim(place.name, place.key, SET_UP);
    if (*place.name && result && error == EEXIST && is_theirs(claim_on(place.name, place.key)) &&
        is_folder(place.name)) {
        set_link(place.key, format(mark, "%s/%s.used", job.claims, place.key));
        if (!strcmp(last_missing, place.key))
            result = 0; /* Another job made it just after this one looked. */
    }
    *last_missing = 0;
    errno = error;
    return leave(&place, result);
}

int remove_folder(int at, const char *path) {
    struct place place;
    Path own;
    const char *file = enter(&place, at, path, false, EDIT);
    if (!*place.name || place.is_private || !is_folder(place.name))
        return leave(&place, syscall(SYS_unlinkat, at, file, AT_REMOVEDIR));
    if (!is_empty(place.name)) return errno = ENOTEMPTY, -1;
    syscall(SYS_unlinkat, AT_FDCWD, format(own, "%s/own%s", job.versions, place.name), AT_REMOVEDIR);
    if (!is_in_use(&place)) {
        long result = syscall(SYS_unlinkat, at, file, AT_REMOVEDIR);
        if (!result || errno != ENOTEMPTY) return result;
    }
    make_private(&place);
    record(place.name, place.key, TRAINING);
    return 0;
}

/* Call a function with the name of each entry in one folder, and the name that it would have in another. */
static int for_entries(const char *old, const char *new, int (*act)(const char *old, const char *new)) {
    void *listing = open_listing(open_folder(old), old);
    char *names = malloc(2 * sizeof(Path)), *other = names + sizeof(Path);
    int result = listing && names ? 0 : -1;
    for (struct dirent *entry; !result && (entry = next_entry(listing));)
        if (!is_dots(entry->d_name))
            result =
                act(format(names, "%s/%s", old, entry->d_name), format(other, "%s/%s", new, entry->d_name));
    int error = errno;
    if (listing) close_listing(listing);
    free(names);
    errno = error;
    return result;
}

static int claim_tree(const char *name, const char *unused) {
    Key key;
    key_of(name, key);
    set_claim(name, key, is_folder(name) ? SET_UP : own_state());
    return is_folder(name) ? for_entries(name, name, claim_tree) : 0;
}

/* Move what this job sees of a folder that it shares with others, file by file. */
static int move_tree(const char *old, const char *new) {
    if (!is_folder(old)) return rename_file(AT_FDCWD, old, AT_FDCWD, new);
    if (make_folder(AT_FDCWD, new, mode_of(old)) && errno != EEXIST) return -1;
    return for_entries(old, new, move_tree) ?: remove_folder(AT_FDCWD, old);
}

static int rename_folder(struct place *from, struct place *to) {
    Path own;
    if (is_in_use(from) || mode_of(format(own, "%s/own%s", job.versions, from->name)) || to->is_private ||
        is_theirs(claim_on(to->name, to->key)))
        return move_tree(from->name, to->name);
    if (syscall(SYS_renameat, AT_FDCWD, from->name, AT_FDCWD, to->name)) {
        int error = errno;
        if (error == ENOTEMPTY && is_theirs(claim_on(to->name, to->key)))
            return move_tree(from->name, to->name);
        return errno = error, -1;
    }
    if (!is_in_cache(to->name)) claim_tree(to->name, NULL);
    return 0;
}

int rename_path(int old_at, const char *old, int new_at, const char *new, unsigned flags) {
    struct place from, to;
    const char *source = enter(&from, old_at, old, false, ALTER),
               *target = enter(&to, new_at, new, false, ALTER);
    bool is_there = mode_of(source == old ? from.name : source), is_same = !strcmp(from.name, to.name);
    if (is_same || flags & ~NO_REPLACE || (*from.name && !is_there))
        return flags ? syscall(SYS_renameat2, old_at, source, new_at, target, flags)
                     : syscall(SYS_renameat, old_at, source, new_at, target);
    if (flags && !syscall(SYS_faccessat, new_at, target, 0)) return errno = EEXIST, -1;
    if (!*from.name || !*to.name || !is_folder(from.name)) return rename_file(old_at, old, new_at, new);
    enter(&from, old_at, old, false, EDIT); /* The snapshot must not bring the old folder back. */
    return leave(&from, rename_folder(&from, &to));
}
