/* Declares what the parts of the preloaded library share. claims.py describes the records on disk.
 *
 * The library reaches the kernel through system calls, since the C library's functions would lead back to it.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/fcntl.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>

long syscall(long, ...);

#define VARIABLE "TENSORSHARE_CLAIMS"
#define BYTECODE "/__pycache__"
#define LONGEST 1024 /* A longer path is left alone, since a thread's stack may be small. */
#define IS_FOLDER(mode) (((mode) & 0170000) == 0040000)
#define PUBLIC __attribute__((visibility("default")))

/* This is the C library's function of a name. It is called with as many arguments as any of ours has. */
#define REAL(name) \
    ({ \
        static long (*real)(long, long, long, long, long); \
        real ? real : (real = dlsym(RTLD_NEXT, #name)); \
    })

typedef char Path[2 * LONGEST];
typedef char Key[17];

/* An intent is what a call is about to do with a path. Those from EDIT on change what the path holds. */
enum intent {
    LOOK,    /* It asks whether the file is there, or how large it is. */
    ALTER,   /* It sets the file's mode, owner or times. */
    READ,    /* It opens a file to read it, or a folder to list it. */
    EDIT,    /* It writes in place, as a database does. */
    APPEND,  /* It writes at the file's end. */
    CREATE,  /* It makes a file or a folder, and fails if that is there. */
    REPLACE, /* It writes the file anew, whatever was there. */
    MOVE,    /* It gives the file another name. */
    REMOVE,
};

/* A claim's state says what its holder last did with the file. */
enum state { SET_UP = 'S', TRAINING = 'T', READ_BACK = 'R', SHARED = 'X' };

struct claim {
    enum state state; /* This is 0 if the path has no claim. */
    long holder;
    bool running;
    double at; /* This is when the claim was made, even if it has lapsed. */
};

/* A place is a path that a call is using. */
struct place {
    char name[LONGEST]; /* This is the path's one absolute name, or "" if the path is left alone. */
    Key key;
    Path elsewhere;
    const char *file; /* The call is to use this path. */
    bool is_private;  /* The file is this job's own version. */
    bool is_gone;     /* The file has been removed for this job, so the call must not remove it. */
    int lock;
};

/* These describe the job. `claims` is "" in a process that belongs to none. */
extern struct job {
    char claims[LONGEST], folder[LONGEST], versions[LONGEST], snapshot[LONGEST], cwd[LONGEST];
    long number, first_second;
} job;

/* records.c */
char *format(char *path, const char *pattern, ...) __attribute__((format(printf, 2, 3)));
bool read_link(const char *path, char *target, size_t size);
unsigned mode_of(const char *path);
bool is_folder(const char *path);
bool is_file(const char *path);
double now(void);
double changed_at(const char *path);
void make_parents(const char *path);
int copy_file(const char *from, const char *to);
void key_of(const char *name, Key key);
bool set_link(const char *target, const char *path);
bool has_stepped(long number);
enum state own_state(void);
bool has_python(const char *folder);
bool holds_a_lock(void);
struct claim claim_on(const char *name, const char *key);
void set_claim(const char *name, const char *key, enum state state);
void drop_claim(const char *key);
bool is_theirs(struct claim claim);
bool version_of(const char *versions, const char *key, char *file);
void make_private(struct place *place);
bool keep_version(const struct place *place, long holder, bool may_copy);
void record(const char *name, const char *key, enum state state);
void note(const char *pattern, const char *name);
bool take_lock(struct place *place);
void drop_lock(struct place *place);

/* paths.c */
const char *below(const char *name, const char *folder);
const char *relative(const char *name);
bool find_name(int at, const char *path, bool follow, enum intent intent, char *name, bool *is_moved);
bool is_exempt(const char *name);
bool is_in_cache(const char *name);
bool in_snapshot(const char *name, const char *key, char *file);

/* waits.c */
struct claim claim_above(const char *name, char *folder, Key key);
struct claim settled_claim(struct place *place);
struct claim claim_for_reading(struct place *place);
void await_writer(struct place *place);
void await_turn_to_look(struct place *place, enum intent intent);

/* rules.c */
const char *enter(struct place *place, int at, const char *path, bool follow, enum intent intent);
long leave(struct place *place, long result);
int remove_file(int at, const char *path);
int rename_file(int old_at, const char *old, int new_at, const char *new);

/* folders.c */
void *open_listing(int descriptor, const char *name);
void *next_entry(void *listing);
void rewind_listing(void *listing);
int close_listing(void *listing);
int make_folder(int at, const char *path, unsigned mode);
int remove_folder(int at, const char *path);
int rename_path(int old_at, const char *old, int new_at, const char *new, unsigned flags);
extern __thread Key last_missing;
