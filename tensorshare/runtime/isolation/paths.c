/* Gives each file one absolute name, however a call spells it, and tells which names are left alone. */
#include "isolation.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MOST_LINKS 8
#define DIGITS "0123456789"
#define DAY_S 86400

static const char *const SYSTEM[] = {"/proc/",      "/sys/",           "/etc/",     "/lib/",
                                     "/lib64/",     "/bin/",           "/usr/bin/", "/usr/lib/",
                                     "/usr/share/", "/usr/local/lib/", NULL};
/* Installed packages are not the user's files. The others are made to be shared between processes. */
static const char *const PARTS[] = {
    "-packages/", "/lib/python3",       "/.git/", "/torchinductor_", "/.triton/",
    "/.nv/",      "/torch_extensions/", NULL};
static const char *const LOCKS[] = {".lock", "/lock", "/LOCK", ".lck", ".filelock", "_lock", NULL};

/* Return the part of a name that is below a folder, or NULL if it is elsewhere. */
const char *below(const char *name, const char *folder) {
    size_t length = strcmp(folder, "/") ? strlen(folder) : 0;
    return *folder && !strncmp(name, folder, length) && name[length] == '/' ? name + length + 1 : NULL;
}

/* Return a name as the user would write it in the job's working folder. */
const char *relative(const char *name) { return below(name, job.cwd) ?: name; }

static bool is_system(const char *name) {
    for (const char *const *each = SYSTEM; *each; each++)
        if (!strncmp(name, *each, strlen(*each))) return true;
    return below(name, "/dev") && !below(name, "/dev/shm");
}

bool is_exempt(const char *name) {
    const char *inside = below(name, job.cwd), *rest = inside ? inside - 1 : name;
    size_t length = strlen(rest), products = strrchr(job.versions, '/') - job.versions + 1;
    for (const char *const *each = PARTS; *each; each++)
        if (strstr(rest, *each)) return true;
    for (const char *const *each = LOCKS; *each; each++)
        if (length >= strlen(*each) && !strcmp(rest + length - strlen(*each), *each)) return true;
    return (!inside && is_system(name)) || !strncmp(name, job.versions, products) ||
           below(name, job.claims) || below(name, job.snapshot) ||
           !strncmp(name, job.folder, strrchr(job.folder, '/') - job.folder + 1);
}

/* An entry that is renamed into a cache is whole, and the same whoever made it. So jobs share it at once. */
bool is_in_cache(const char *name) { return strcasestr(relative(name), "cache"); }

/* Find the snapshot's copy of a file, unless a job has changed the file since. */
bool in_snapshot(const char *name, const char *key, char *file) {
    Path mark;
    double copied = *job.snapshot ? changed_at(format(file, "%s%s", job.snapshot, name)) : 0;
    return copied && changed_at(format(mark, "%s/%s.changed", job.claims, key)) < copied;
}

/* Write the absolute name of a folder, without its links. Its last parts need not exist. */
static bool name_folder(int at, char *path, char *name) {
    if (!*path && at == AT_FDCWD) return syscall(SYS_getcwd, name, LONGEST) > 0 && *name == '/';
    char *missing = path + strlen(path), link[48];
    long folder;
    for (;;) {
        char kept = *missing;
        *missing = 0;
        folder = syscall(SYS_openat, at, *path ? path : ".", O_PATH | O_DIRECTORY | O_CLOEXEC);
        *missing = kept;
        if (folder >= 0) break;
        if (errno != ENOENT || missing == path) return false;
        while (--missing > path && missing[-1] != '/') continue;
    }
    snprintf(link, sizeof link, "/proc/self/fd/%ld", folder);
    bool is_named = read_link(link, name, LONGEST) && *name == '/';
    syscall(SYS_close, folder);
    for (char *part, *rest; is_named && (part = strtok_r(missing, "/", &rest)); missing = NULL) {
        if (!strcmp(part, "..") || strlen(name) + strlen(part) + 2 > LONGEST) return false;
        if (strcmp(part, ".")) strcat(strcat(name, name[1] ? "/" : ""), part);
    }
    return is_named;
}

/* Write the absolute name of a path, whose last part stays as it is even if it is a link. */
static bool name_path(int at, char *path, char *name) {
    char *last = strrchr(path, '/'), part[256];
    last = last ? last + 1 : path;
    if (!*last || !strcmp(last, ".") || !strcmp(last, "..")) return name_folder(at, path, name);
    if (strlen(last) >= sizeof part) return false;
    strcpy(part, last);
    *last = 0;
    if (!name_folder(at, path, name) || strlen(name) + strlen(part) + 2 > LONGEST) return false;
    strcat(strcat(name, name[1] ? "/" : ""), part);
    return true;
}

/* Tell whether a file's own name spells a second that has passed within `age_s`, and since the job started.
 *
 * That is a Unix time, or a time of day as in 14-05-09 or 20260102_140509. Six digits with no date or
 * separators count only in a name with no suffix, since the files of data sets are numbered like that.
 */
static bool spells_the_time(const char *part, long age_s) {
    time_t second = now();
    struct tm local;
    localtime_r(&second, &local);
    if (age_s > second - job.first_second) age_s = second - job.first_second;
    char date[8], digits[256] = "";
    strftime(date, sizeof date, "%m%d", &local);
    for (const char *at = part; *at; at++)
        if (strchr(DIGITS, *at)) strncat(digits, at, 1);
    bool is_dated = strlen(digits) >= 10 && strstr(digits, date);
    for (const char *at = part; *(at += strcspn(at, DIGITS)); at += strspn(at, DIGITS)) {
        size_t length = strspn(at, DIGITS);
        if (length == 10 && second - atol(at) >= 0 && second - atol(at) <= age_s) return true;
        int hour, minute, seconds, taken = 0;
        if (length == 2) sscanf(at, "%2d%*1[-_:.h]%2d%*1[-_:.m]%2d%n", &hour, &minute, &seconds, &taken);
        else if (length >= 6 && (is_dated || (length == 6 && !strchr(part, '.'))))
            sscanf(at + length - 6, "%2d%2d%2d%n", &hour, &minute, &seconds, &taken);
        if (taken != (length == 2 ? 8 : 6) || hour > 23 || minute > 59 || seconds > 59) continue;
        long since = second - (3600 * hour + 60 * minute + seconds);
        if (since % DAY_S <= age_s || (since + local.tm_gmtoff) % DAY_S <= age_s) return true;
    }
    return false;
}

/* Tell whether a job that ran beside this one took the name first. If nobody has, a writer takes it. */
static bool is_taken(const char *name, const char *key, bool writes) {
    Path path;
    char text[32];
    snprintf(text, sizeof text, "%ld", job.number);
    format(path, "%s/%s.first", job.claims, key);
    if (writes && !mode_of(name)) syscall(SYS_symlinkat, text, AT_FDCWD, path);
    if (!read_link(path, text, sizeof text)) return false;
    double ended = changed_at(format(path, "%s/%s/ended", job.claims, text));
    return atol(text) != job.number &&
           (!ended || ended > changed_at(format(path, "%s/%ld/job", job.claims, job.number)));
}

/* Add the job's number to a part of a name that another job has chosen in the same second.
 *
 * In turn, the two would have had different names. Tell whether the name was changed.
 */
static bool move_apart(char *name, enum intent intent) {
    bool writes = intent == APPEND || intent == CREATE || intent == REPLACE;
    for (char *part = name + 1, *end; *part; part = end + !!*end) {
        int digits = 0;
        for (end = part; *end && *end != '/'; end++) digits += *end >= '0' && *end <= '9';
        if (digits < 6 || end - name <= (long)strlen(job.cwd) * !!below(name, job.cwd)) continue;
        Path mark, moved;
        Key key;
        char kept = *end;
        *end = 0;
        key_of(name, key);
        if (!read_link(format(mark, "%s/moved/%s", job.versions, key), moved, LONGEST) &&
            (writes || intent == LOOK) && spells_the_time(part, writes ? 600 : 2) &&
            is_taken(name, key, writes)) {
            char *suffix = kept ? NULL : strrchr(part, '.');
            suffix = suffix && !strchr(DIGITS, suffix[1]) ? suffix : end;
            format(moved, "%.*s-%ld%s", (int)(suffix - name), name, job.number, suffix);
            if (kept && is_folder(name)) syscall(SYS_mkdirat, AT_FDCWD, moved, 0777);
            if (set_link(moved, mark))
                note("wrote to %s, since another job chose the same name in the same second", moved);
        }
        *end = kept;
        if (*moved && strlen(moved) + strlen(end) < LONGEST) return strcpy(name, strcat(moved, end));
    }
    return false;
}

/* Write the name of the file that a call means, and tell whether there is one to look after. */
bool find_name(int at, const char *path, bool follow, enum intent intent, char *name, bool *is_moved) {
    if (!*job.claims || !path || !*path || strlen(path) >= LONGEST) return false;
    /* Most calls of a Python that starts up end here. */
    if (*path == '/' && !strstr(path, "/..") && is_exempt(path)) return false;
    Path spelt, file;
    strcpy(spelt, path);
    for (int links = 0; links < MOST_LINKS && name_path(at, spelt, name); links++, at = AT_FDCWD) {
        if (is_exempt(name) || strstr(name, BYTECODE)) return true;
        *is_moved |= move_apart(name, intent);
        Key key;
        char target[LONGEST];
        key_of(name, key);
        bool is_private = follow && version_of(job.versions, key, file);
        if (!follow || !read_link(is_private ? file : name, target, LONGEST)) return true;
        *is_moved |= is_private;
        format(spelt, "%.*s%s", *target == '/' ? 0 : (int)(strrchr(name, '/') + 1 - name), name, target);
    }
    return false;
}
