/* Stands in for the C library's functions that take a path, and says what each is about to do with it.
 *
 * The arguments that only pass through are declared as `long`, which serves on every 64-bit Linux. The calls
 * that an allocator may make as it starts go straight to the kernel, since `dlsym` may allocate.
 */
#include "isolation.h"

#define ALSO(other, name) extern __typeof__(name) other __attribute__((alias(#name), visibility("default")));
#define FOLLOWS(flags) (!((flags) & AT_SYMLINK_NOFOLLOW))
#define AT_PATH(at, path, follow, intent, call) \
    struct place place; \
    const char *file = enter(&place, at, path, follow, intent); \
    return leave(&place, call);
#define BY_PATH(name, follow, intent) \
    PUBLIC long name(const char *path, long a, long b, long c, long d) { \
        AT_PATH(AT_FDCWD, path, follow, intent, REAL(name)((long)file, a, b, c, d)) \
    }
#define BY_FOLDER(name, follow, intent) \
    PUBLIC long name(int at, const char *path, long a, long b, long c) { \
        AT_PATH(at, path, follow, intent, REAL(name)(at, (long)file, a, b, c)) \
    }

/* These open a file. */

static enum intent intent_of(int flags) {
    if (flags & O_PATH || (flags & __O_TMPFILE)) return LOOK;
    if (flags & O_CREAT && flags & O_EXCL) return CREATE;
    if (flags & O_TRUNC) return REPLACE;
    if (flags & O_APPEND) return APPEND;
    return (flags & O_ACCMODE) == O_RDONLY && !(flags & O_CREAT) ? READ : EDIT;
}

PUBLIC int openat(int at, const char *path, int flags, unsigned mode) {
    enum intent intent = intent_of(flags);
    /* `cp` replaces a file without O_CREAT, but the job's own version may not exist yet. */
    if (intent == REPLACE && !(flags & O_CREAT)) {
        struct place old;
        if (!syscall(SYS_faccessat, at, enter(&old, at, path, true, ALTER), 0)) flags |= O_CREAT, mode = 0666;
    }
    AT_PATH(at, path, !(flags & O_NOFOLLOW) && intent != CREATE, intent,
            syscall(SYS_openat, at, file, flags, mode))
}

PUBLIC int open(const char *path, int flags, unsigned mode) { return openat(AT_FDCWD, path, flags, mode); }
PUBLIC int creat(const char *path, unsigned mode) { return open(path, O_WRONLY | O_CREAT | O_TRUNC, mode); }
ALSO(openat64, openat)
ALSO(__openat_2, openat)
ALSO(__openat64_2, openat)
ALSO(open64, open)
ALSO(__open_2, open)
ALSO(__open64_2, open)
ALSO(creat64, creat)

static enum intent intent_of_mode(const char *mode) {
    if (*mode == 'w') return strchr(mode, 'x') ? CREATE : REPLACE;
    return *mode == 'a' ? APPEND : strchr(mode, '+') ? EDIT : READ;
}

PUBLIC long fopen(const char *path, const char *mode) {
    AT_PATH(AT_FDCWD, path, true, intent_of_mode(mode), REAL(fopen)((long)file, (long)mode, 0, 0, 0))
}

PUBLIC long freopen(const char *path, const char *mode, long stream) {
    AT_PATH(AT_FDCWD, path, true, intent_of_mode(mode), REAL(freopen)((long)file, (long)mode, stream, 0, 0))
}

ALSO(fopen64, fopen)
ALSO(freopen64, freopen)
BY_PATH(truncate, true, EDIT)
ALSO(truncate64, truncate)

/* These look at a file. Programs that were built for a C library before 2.33 call those with an x. */

PUBLIC int fstatat(int at, const char *path, void *found, int flags) {
    struct place place;
    long result = syscall(SYS_newfstatat, at, enter(&place, at, path, FOLLOWS(flags), LOOK), found, flags);
    if (result && *place.name) strcpy(last_missing, place.key);
    return result;
}

PUBLIC int stat(const char *path, void *found) { return fstatat(AT_FDCWD, path, found, 0); }
PUBLIC int lstat(const char *path, void *found) {
    return fstatat(AT_FDCWD, path, found, AT_SYMLINK_NOFOLLOW);
}
PUBLIC int __xstat(int version, const char *path, void *found) { return stat(path, found); }
PUBLIC int __lxstat(int version, const char *path, void *found) { return lstat(path, found); }
PUBLIC int __fxstatat(int version, int at, const char *path, void *found, int flags) {
    return fstatat(at, path, found, flags);
}
ALSO(fstatat64, fstatat)
ALSO(stat64, stat)
ALSO(lstat64, lstat)
ALSO(__xstat64, __xstat)
ALSO(__lxstat64, __lxstat)
ALSO(__fxstatat64, __fxstatat)

PUBLIC int statx(int at, const char *path, int flags, long mask, void *found) {
    AT_PATH(at, path, FOLLOWS(flags), LOOK, syscall(SYS_statx, at, file, flags, mask, found))
}

PUBLIC int access(const char *path, int mode) {
    AT_PATH(AT_FDCWD, path, true, LOOK, syscall(SYS_faccessat, AT_FDCWD, file, mode))
}

PUBLIC long readlinkat(int at, const char *path, char *target, long size) {
    AT_PATH(at, path, false, LOOK, syscall(SYS_readlinkat, at, file, target, size))
}

PUBLIC long readlink(const char *path, char *target, long size) {
    return readlinkat(AT_FDCWD, path, target, size);
}

BY_FOLDER(faccessat, FOLLOWS(b), LOOK)
BY_PATH(eaccess, true, LOOK)
BY_PATH(euidaccess, true, LOOK)
BY_PATH(getxattr, true, LOOK)
BY_PATH(lgetxattr, false, LOOK)
BY_PATH(listxattr, true, LOOK)
BY_PATH(llistxattr, false, LOOK)

/* These change how a file is described, or enter a folder. They must never lead into the snapshot. */

BY_PATH(chdir, true, ALTER)
BY_PATH(chmod, true, ALTER)
BY_FOLDER(fchmodat, FOLLOWS(b), ALTER)
BY_PATH(chown, true, ALTER)
BY_PATH(lchown, false, ALTER)
BY_FOLDER(fchownat, FOLLOWS(c), ALTER)
BY_PATH(utime, true, ALTER)
BY_PATH(utimes, true, ALTER)
BY_FOLDER(utimensat, FOLLOWS(b), ALTER)
BY_PATH(setxattr, true, ALTER)
BY_PATH(lsetxattr, false, ALTER)

/* These make, remove and rename. */

PUBLIC int symlinkat(const char *target, int at, const char *path) {
    AT_PATH(at, path, false, CREATE, syscall(SYS_symlinkat, target, at, file))
}

PUBLIC int linkat(int old_at, const char *old, int at, const char *path, int flags) {
    struct place from;
    const char *source = enter(&from, old_at, old, flags & AT_SYMLINK_FOLLOW, ALTER);
    AT_PATH(at, path, false, CREATE, syscall(SYS_linkat, old_at, source, at, file, flags))
}

PUBLIC int symlink(const char *target, const char *path) { return symlinkat(target, AT_FDCWD, path); }
PUBLIC int link(const char *old, const char *new) { return linkat(AT_FDCWD, old, AT_FDCWD, new, 0); }
PUBLIC int mkdirat(int at, const char *path, unsigned mode) { return make_folder(at, path, mode); }
PUBLIC int mkdir(const char *path, unsigned mode) { return make_folder(AT_FDCWD, path, mode); }
PUBLIC int rmdir(const char *path) { return remove_folder(AT_FDCWD, path); }
PUBLIC int unlink(const char *path) { return remove_file(AT_FDCWD, path); }
PUBLIC int remove(const char *path) { return !unlink(path) ? 0 : errno == EISDIR ? rmdir(path) : -1; }
PUBLIC int unlinkat(int at, const char *path, int flags) {
    return (flags & AT_REMOVEDIR ? remove_folder : remove_file)(at, path);
}
PUBLIC int renameat2(int old_at, const char *old, int new_at, const char *new, unsigned flags) {
    return rename_path(old_at, old, new_at, new, flags);
}
PUBLIC int renameat(int old_at, const char *old, int new_at, const char *new) {
    return rename_path(old_at, old, new_at, new, 0);
}
PUBLIC int rename(const char *old, const char *new) { return rename_path(AT_FDCWD, old, AT_FDCWD, new, 0); }

/* These list a folder. */

PUBLIC void *opendir(const char *path) {
    struct place place;
    const char *file = enter(&place, AT_FDCWD, path, true, READ);
    long folder = syscall(SYS_openat, AT_FDCWD, file, O_RDONLY | O_NONBLOCK | O_DIRECTORY | O_CLOEXEC);
    return open_listing(folder, place.name);
}

PUBLIC void *fdopendir(int folder) {
    struct place place;
    enter(&place, folder, ".", true, ALTER);
    return folder < 0 ? (errno = EBADF, NULL) : open_listing(folder, place.name);
}

PUBLIC void *readdir(void *listing) { return next_entry(listing); }
PUBLIC void rewinddir(void *listing) { rewind_listing(listing); }
PUBLIC int closedir(void *listing) { return close_listing(listing); }
ALSO(readdir64, readdir)
