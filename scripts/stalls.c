/* Stalls a process at random around the calls whose effects other processes can see, so that rare races
 * become common. `make races` preloads it into every process of the tests. STALL_FACTOR lengthens the stalls.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static double factor = 1, credit_s, last_s;
static __typeof__(write) *real_write; /* Signal handlers write, and must not call dlsym. */

__attribute__((constructor)) static void begin(void) {
    const char *given = getenv("STALL_FACTOR");
    if (given) factor = atof(given);
    real_write = REAL(write);
}

/* A process may lose 0.6 s at once, and then a tenth of its time, so that a busy one still gets on. */
static void stall(double chance) {
    int error = errno;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double now_s = now.tv_sec + now.tv_nsec * 1e-9;
    unsigned seed = now.tv_nsec;
    credit_s += (now_s - last_s) * 0.1 * factor;
    last_s = now_s;
    if (credit_s > 0.6 * factor) credit_s = 0.6 * factor;
    if (credit_s > 0 && rand_r(&seed) < chance * RAND_MAX) {
        double draw = (double)rand_r(&seed) / RAND_MAX, seconds = (0.01 + 0.25 * draw * draw) * factor;
        credit_s -= seconds;
        usleep(seconds * 1e6);
    }
    errno = error;
}

/* Small writes to a nearly empty file are the ones that a reader waits for. */
ssize_t write(int file, const void *data, size_t size) {
    struct stat status;
    if (size < 8192 && !fstat(file, &status) && S_ISREG(status.st_mode)) stall(status.st_size < 200 ? 0.5 : 0.1);
    return (real_write ? real_write : REAL(write))(file, data, size);
}

#define AROUND(name, parameters, arguments, before) \
    int name parameters {                           \
        stall(before);                              \
        int result = REAL(name) arguments;          \
        if (result >= 0) stall(0.2);                \
        return result;                              \
    }

AROUND(rename, (const char *from, const char *to), (from, to), 0.2)
AROUND(unlink, (const char *path), (path), 0)
AROUND(mkdir, (const char *path, mode_t mode), (path, mode), 0)
AROUND(kill, (pid_t process, int number), (process, number), 0.2)
AROUND(flock, (int file, int operation), (file, operation), 0)
AROUND(fork, (void), (), 0)
AROUND(setsid, (void), (), 0.2)

/* What a process has learnt of a job's files may no longer be true when it acts. */
int stat64(const char *path, struct stat64 *status) {
    int result = REAL(stat64)(path, status);
    if (strstr(path, "/jobs/") || strstr(path, "/runs/")) stall(0.02);
    return result;
}

/* The same holds for the store, whose transactions end with an unlock. */
int fcntl64(int file, int command, ...) {
    va_list rest;
    va_start(rest, command);
    struct flock *lock = va_arg(rest, void *);
    va_end(rest);
    int result = REAL(fcntl64)(file, command, lock);
    if (command == F_SETLK && lock->l_type == F_UNLCK) stall(0.02);
    return result;
}
