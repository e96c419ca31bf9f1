/* Reads and writes the records that jobs share: claims, private versions and locks. */
#include "isolation.h"

#include <asm/stat.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define LOCK_PATIENCE_S 10.0 /* The lock's holder may have been paused. */
#define LARGEST_LOCK_FILE 256
#define MOST_NOTES 3

struct job job;

struct entry {
    uint64_t inode, offset;
    unsigned short length;
    char type, name[];
};

char *format(char *path, const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(path, sizeof(Path), pattern, arguments);
    va_end(arguments);
    return path;
}

bool read_link(const char *path, char *target, size_t size) {
    long length = syscall(SYS_readlinkat, AT_FDCWD, path, target, size);
    bool is_whole = length > 0 && length < (long)size;
    target[is_whole ? length : 0] = 0;
    return is_whole;
}

static bool about(const char *path, struct stat *found) {
    return syscall(SYS_newfstatat, AT_FDCWD, path, found, AT_SYMLINK_NOFOLLOW) == 0;
}

/* Return the type and the permissions of what is at a path, or 0 if nothing is. */
unsigned mode_of(const char *path) {
    struct stat found;
    return about(path, &found) ? found.st_mode : 0;
}

bool is_folder(const char *path) { return IS_FOLDER(mode_of(path)); }

/* Tell whether a path holds a regular file or a symbolic link. */
bool is_file(const char *path) { return (mode_of(path) & 0150000) == 0100000; }

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Return when a file last changed, or 0 if there is none. */
double changed_at(const char *path) {
    struct stat found;
    return about(path, &found) ? found.st_ctime + found.st_ctime_nsec / 1e9 : 0;
}

void make_parents(const char *path) {
    Path parent;
    *strrchr(strcpy(parent, path), '/') = 0;
    if (!*parent || mode_of(parent)) return;
    for (char *end = parent; (end = strchr(end + 1, '/')); *end = '/') {
        *end = 0;
        syscall(SYS_mkdirat, AT_FDCWD, parent, 0777);
    }
    syscall(SYS_mkdirat, AT_FDCWD, parent, 0777);
}

/* Copy a file or a link to another file system. What was at `to` stays unless the copy is whole. */
int copy_file(const char *from, const char *to) {
    Path draft;
    if (read_link(from, draft, LONGEST)) return set_link(draft, to) ? 0 : -1;
    format(draft, "%s.%ld~", to, syscall(SYS_gettid));
    long source = syscall(SYS_openat, AT_FDCWD, from, O_RDONLY | O_CLOEXEC), sent = -1;
    if (source < 0) return -1;
    long copy = syscall(SYS_openat, AT_FDCWD, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode_of(from));
    while (copy >= 0 && (sent = syscall(SYS_sendfile, copy, source, NULL, 1L << 30)) > 0) continue;
    if (copy >= 0 && syscall(SYS_close, copy)) sent = -1;
    if (!sent) sent = syscall(SYS_renameat, AT_FDCWD, draft, AT_FDCWD, to);
    int error = errno;
    syscall(SYS_close, source);
    if (sent) syscall(SYS_unlinkat, AT_FDCWD, draft, 0);
    errno = error;
    return sent;
}

/* A name's key is its FNV-1a hash, in hexadecimal. */
void key_of(const char *name, Key key) {
    uint64_t hash = 0xcbf29ce484222325;
    while (*name) hash = (hash ^ (unsigned char)*name++) * 0x100000001b3;
    for (int at = 15; at >= 0; at--, hash >>= 4) key[at] = "0123456789abcdef"[hash & 15];
    key[16] = 0;
}

/* Make or replace a symbolic link, in one step for those who read it. */
bool set_link(const char *target, const char *path) {
    if (!syscall(SYS_symlinkat, target, AT_FDCWD, path)) return true;
    Path draft;
    format(draft, "%s.%ld~", path, syscall(SYS_gettid));
    return !syscall(SYS_symlinkat, target, AT_FDCWD, draft) &&
           !syscall(SYS_renameat, AT_FDCWD, draft, AT_FDCWD, path);
}

/* Tell whether the start of any file in a folder passes a test, which also gets the file's name. */
static bool any_file(const char *path, bool (*test)(const char *start, const char *name)) {
    long folder = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC), size;
    uint64_t entries[64];
    bool found = false;
    while (folder >= 0 && !found && (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0) {
        for (char *at = (char *)entries; !found && at < (char *)entries + size;) {
            struct entry *entry = (struct entry *)at;
            char start[512] = {0};
            long file = syscall(SYS_openat, folder, entry->name, O_RDONLY | O_CLOEXEC);
            found =
                file >= 0 && syscall(SYS_read, file, start, sizeof start - 1) > 0 && test(start, entry->name);
            if (file >= 0) syscall(SYS_close, file);
            at += entry->length;
        }
    }
    if (folder >= 0) syscall(SYS_close, folder);
    return found;
}

static bool counts_steps(const char *report, const char *name) {
    return memcmp(report, &(int64_t){0}, sizeof(int64_t));
}

/* Tell whether a job has taken a training step. Steps that are only guessed may be those of a download. */
bool has_stepped(long number) {
    static long known[64];
    Path path;
    if (known[number % 64] != number &&
        any_file(format(path, "%s/%ld/job/steps", job.claims, number), counts_steps) &&
        !mode_of(format(path, "%s/%ld/job/guessed", job.claims, number)))
        known[number % 64] = number;
    return known[number % 64] == number;
}

enum state own_state(void) { return has_stepped(job.number) ? TRAINING : SET_UP; }

static bool is_python(const char *start, const char *name) {
    return !strcmp(strrchr(name, '.') ?: "", ".py");
}

bool has_python(const char *folder) { return *job.snapshot && any_file(folder, is_python); }

static bool is_held_lock(const char *info, const char *descriptor) {
    char path[64];
    struct stat found;
    snprintf(path, sizeof path, "/proc/self/fd/%s", descriptor);
    return strstr(info, " WRITE ") && !strstr(info, "OFDLCK") &&
           !syscall(SYS_newfstatat, AT_FDCWD, path, &found, 0) && found.st_size <= LARGEST_LOCK_FILE;
}

/* Tell whether this process holds a lock file, as one does that takes turns with others by itself. */
bool holds_a_lock(void) { return any_file("/proc/self/fdinfo", is_held_lock); }

/* Return the claim on a path. That of an ended job lapses once anyone else has changed the file. */
struct claim claim_on(const char *name, const char *key) {
    Path path;
    char text[32];
    if (!read_link(format(path, "%s/%s", job.claims, key), text, sizeof text)) return (struct claim){0};
    struct claim claim = {text[0], atol(text + 1), true, changed_at(path)};
    double changed = changed_at(name);
    double ended = changed_at(format(path, "%s/%ld/ended", job.claims, claim.holder));
    struct claim lapsed = {.at = claim.at};
    if (!ended) return changed || claim.state == READ_BACK ? claim : lapsed;
    claim.running = false;
    bool stands = claim.state == SHARED || changed <= ended || changed <= claim.at || is_folder(name);
    return changed && stands ? claim : lapsed;
}

void set_claim(const char *name, const char *key, enum state state) {
    Path path;
    char text[32], old[32];
    snprintf(text, sizeof text, "%c%ld", state, job.number);
    if (read_link(format(path, "%s/%s", job.claims, key), old, sizeof old) && !strcmp(old, text)) return;
    if (set_link(text, path) && (state == SET_UP || state == TRAINING)) record(name, key, state);
}

void drop_claim(const char *key) {
    Path path;
    syscall(SYS_unlinkat, AT_FDCWD, format(path, "%s/%s", job.claims, key), 0);
}

bool is_theirs(struct claim claim) {
    return claim.state && claim.state != SHARED && claim.holder != job.number;
}

/* Find where a job keeps its own version of a path, and tell whether it has one. That may be no file. */
bool version_of(const char *versions, const char *key, char *file) {
    Path path;
    return read_link(format(path, "%s/private/%s", versions, key), file, sizeof(Path));
}

/* Have a path lead to a version of this job's own from now on, which is no file yet. */
void make_private(struct place *place) {
    Path path;
    make_parents(format(place->elsewhere, "%s/own%s", job.versions, place->name));
    set_link(place->elsewhere, format(path, "%s/private/%s", job.versions, place->key));
    place->file = place->elsewhere;
    place->is_private = true;
}

/* Move an ended job's file into its output folder, unless it has a copy. Tell whether it was moved. */
bool keep_version(const struct place *place, long holder, bool may_copy) {
    char versions[LONGEST], cwd[LONGEST];
    Path path, kept;
    if (!read_link(format(path, "%s/%ld/versions", job.claims, holder), versions, LONGEST) ||
        !read_link(format(path, "%s/%ld/cwd", job.claims, holder), cwd, LONGEST) || !mode_of(versions) ||
        version_of(versions, place->key, kept))
        return false;
    /* versions.py chooses the same path. */
    const char *inside = below(place->name, cwd) ?: place->name + 1;
    int above = strrchr(versions, '/') - versions;
    if (mode_of(format(kept, "%.*s/out/%s", above, versions, inside)))
        format(kept, "%.*s/out/versions/%s", above, versions, inside);
    make_parents(kept);
    if (syscall(SYS_renameat, AT_FDCWD, place->name, AT_FDCWD, kept) &&
        (!may_copy || copy_file(place->name, kept)))
        return false;
    return set_link(kept, format(path, "%s/private/%s", versions, place->key));
}

static void append(const char *path, const char *text, size_t size) {
    long file = syscall(SYS_openat, AT_FDCWD, path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (file < 0) return;
    syscall(SYS_write, file, text, size);
    syscall(SYS_close, file);
}

/* Add a path to those that the job's keeper looks at when the job has ended. */
void record(const char *name, const char *key, enum state state) {
    Path path, text;
    format(text, "%c%s%s", state, key, name);
    append(format(path, "%s/written", job.versions), text, strlen(text) + 1);
}

/* Have the report say something of a file, in words that follow the job's name. */
void note(const char *pattern, const char *name) {
    static int made;
    Path path, text;
    if (made++ >= MOST_NOTES) return;
    format(text, "note %s\n", format(path, pattern, relative(name)));
    for (char *at = text; at[1]; at++) *at = (unsigned char)*at < ' ' ? ' ' : *at;
    append(format(path, "%s/remarks", job.folder), text, strlen(text));
}

/* Lock a path against the lab's other jobs, and tell whether that worked. Each key has a byte of one file. */
bool take_lock(struct place *place) {
    Path path;
    struct flock range = {.l_type = F_WRLCK, .l_start = strtoll(place->key + 1, NULL, 16), .l_len = 1};
    place->lock = syscall(SYS_openat, AT_FDCWD, format(path, "%s/lock", job.claims), O_RDWR | O_CLOEXEC);
    for (double until = now() + LOCK_PATIENCE_S; place->lock >= 0 && now() < until;) {
        if (!syscall(SYS_fcntl, place->lock, F_OFD_SETLK, &range)) return true;
        if (errno != EAGAIN && errno != EACCES) break;
        nanosleep(&(struct timespec){0, 1000000}, NULL);
    }
    return false;
}

void drop_lock(struct place *place) {
    if (place->lock < 0) return;
    /* Closing would not be enough, if another thread has forked meanwhile. */
    syscall(SYS_fcntl, place->lock, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
    syscall(SYS_close, place->lock);
    place->lock = -1;
}

__attribute__((constructor)) static void find_job(void) {
    const char *own = getenv(VARIABLE), *number = own ? strrchr(own, '/') : NULL;
    Path path;
    char second[32];
    int error = errno;
    if (number && strlen(own) < LONGEST && read_link(format(path, "%s/job", own), job.folder, LONGEST) &&
        read_link(format(path, "%s/versions", own), job.versions, LONGEST) &&
        read_link(format(path, "%s/cwd", own), job.cwd, LONGEST) &&
        read_link(format(path, "%s/first-second", own), second, sizeof second)) {
        read_link(format(path, "%s/snapshot", own), job.snapshot, LONGEST);
        job.number = atol(number + 1);
        job.first_second = atol(second);
        memcpy(job.claims, own, number - own);
    }
    errno = error;
}
