/* Follows a process as it ends or becomes another program.
 *
 * hook/_tensorshare_ending.py records how a script ends, but sees neither `os._exit` nor `os.exec`. With
 * those recorded here, a script that has left no record is known to have been killed.
 */
#include "isolation.h"

extern char **environ;

static void add_to_script(const char *text, size_t size, int flags) {
    Path path;
    if (!*job.claims) return;
    format(path, "%s/scripts/%ld", job.folder, syscall(SYS_getpid));
    long record = syscall(SYS_openat, AT_FDCWD, path, O_WRONLY | O_CLOEXEC | flags);
    if (record < 0) return;
    syscall(SYS_write, record, text, size);
    syscall(SYS_close, record);
}

PUBLIC __attribute__((noreturn)) void _exit(int code) {
    add_to_script((char[]){code, code}, 2, 0);
    for (;;) syscall(SYS_exit_group, code);
}

/* This keeps the library in a program for which a script sets LD_PRELOAD anew, as for tcmalloc. */

static const char *own_path = "";

__attribute__((constructor)) static void find_own_path(void) {
    Dl_info about;
    if (dladdr(&job, &about)) own_path = about.dli_fname;
}

PUBLIC int execve(const char *path, char *const *words, char *const *variables) {
    size_t count = 0, kept = 0;
    const char *others = "LD_PRELOAD=";
    bool is_of_job = false;
    for (; variables && variables[count]; count++) {
        is_of_job |= !strncmp(variables[count], VARIABLE "=", sizeof VARIABLE);
        if (!strncmp(variables[count], "LD_PRELOAD=", 11)) others = variables[count];
    }
    char *changed[count + 2], preload[strlen(others) + strlen(own_path) + 2];
    if (is_of_job && !strstr(others, own_path)) {
        for (size_t at = 0; at < count; at++)
            if (variables[at] != others) changed[kept++] = variables[at];
        changed[kept++] = strcat(strcat(strcpy(preload, others), ":"), own_path);
        changed[kept] = NULL;
        variables = changed;
    }
    add_to_script("unseen \n", 8, O_APPEND);
    return syscall(SYS_execve, path, words, variables);
}

PUBLIC int execv(const char *path, char *const *words) { return execve(path, words, environ); }
