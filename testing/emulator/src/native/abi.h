// What a compiled module and the engine that runs its threads know of each other.

struct emulated_dim3 {
    unsigned x, y, z;
};

// A module has one, which the engine fills in for the thread that runs.
struct emulated_thread {
    struct emulated_dim3 thread, block, threads, blocks;
    void (*barrier)(int line);
    unsigned long long (*shuffle)(unsigned long long value, int lane, int line);
    void (*trap)(int code, const char *why, int line);
};

struct emulated_kernel {
    const char *name;
    void (*run)(const void *argument);
    struct emulated_thread *thread;
    unsigned argument_bytes, most_threads;
    // The module's zero-initialised statics, which are its kernels' shared memory. The first launch narrows this to
    // the part that the kernel writes.
    char *shared, *shared_end;
    int has_run;
};

enum { EMULATED_ILLEGAL_ADDRESS = 700, EMULATED_MISALIGNED_ADDRESS = 716, EMULATED_LAUNCH_FAILED = 719 };
