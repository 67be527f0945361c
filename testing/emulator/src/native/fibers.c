// Runs the threads of a launch, one at a time, under the emulator's lock.
//
// A warp runs as far as the next barrier before any other starts, and a thread as far as the next shuffle, so code
// that lacks a barrier reads what is not yet written, in one of the two orders. A thread that never waits hands its
// fiber straight to the next, so a kernel with no barrier costs a call a thread.

#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "abi.h"

enum { WARP = 32, MOST_THREADS = 1024, STACK = 256 << 10, GUARD = 64 << 10, POISON = 0xff, NONE = -1 };
enum state { NEW, READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct fiber {
    void *resume[5];
    char *stack;
};

static struct {
    enum state state;
    struct emulated_dim3 index;
    struct fiber *fiber;
    int line, lanes;
    unsigned long long given, taken;
} threads[MOST_THREADS];

static struct fiber fibers[MOST_THREADS], *idle[MOST_THREADS];
static int made, idle_count;

static struct {
    struct emulated_kernel *kernel;
    const void *argument;
    int count, warps, is_backwards;
    // The places in the order of warps and of lanes, and the thread that runs.
    int warp, lane, current;
    void *finish[5];
    sigjmp_buf failure;
    pthread_t host;
    volatile int is_running, code;
    char *message;
    size_t room;
} launch;

static _Noreturn void trap(int code, const char *why, int line) {
    struct emulated_thread *at = launch.kernel->thread;
    char place[32] = "";
    if (line > 0) snprintf(place, sizeof place, "line %d, ", line);
    snprintf(launch.message, launch.room, "%s (%sthread %d of block %u,%u,%u)", why, place, launch.current, at->block.x,
             at->block.y, at->block.z);
    launch.code = code;
    siglongjmp(launch.failure, 1);
}

static void begin_block(void) {
    memset(launch.kernel->shared, POISON, launch.kernel->shared_end - launch.kernel->shared);
    for (int t = 0; t < launch.count; t++) threads[t].state = NEW;
    launch.warp = launch.lane = 0;
}

static int step(unsigned *index, unsigned length, int is_backwards) {
    unsigned last = is_backwards ? 0 : length - 1;
    int is_within = *index != last;
    *index = is_within ? *index + (is_backwards ? -1 : 1) : length - 1 - last;
    return is_within;
}

// Completes a shuffle among the threads from `first` on, if they wait for one.
static int exchange(int first) {
    int end = first + WARP < launch.count ? first + WARP : launch.count, waiting = NONE;
    for (int t = first; t < end; t++)
        if (threads[t].state == AT_SHUFFLE) waiting = t;
    if (waiting == NONE) return 0;
    for (int t = first; t < end; t++) {
        if (threads[t].state == DONE) continue;
        if (threads[t].state != AT_SHUFFLE || threads[t].line != threads[waiting].line)
            trap(EMULATED_LAUNCH_FAILED, "a shuffle that only a part of the warp reaches", threads[waiting].line);
        // What a lane that has exited gives is undefined.
        int source = first + ((t - first) ^ threads[t].lanes) % WARP;
        threads[t].taken = source < end && threads[source].state != DONE ? threads[source].given : ~0ull;
        threads[t].state = READY;
    }
    return 1;
}

// Opens the barrier, if any thread waits at one. Threads that have exited count as arrived.
static int release(void) {
    int line = 0;
    for (int t = 0; t < launch.count; t++) {
        if (threads[t].state == DONE) continue;
        if (line && threads[t].line != line) trap(EMULATED_LAUNCH_FAILED, "threads wait at different barriers", line);
        line = threads[t].line;
        threads[t].state = READY;
    }
    return line != 0;
}

// Chooses the next thread, or NONE at the end of the grid.
static int pick(void) {
    struct emulated_thread *at = launch.kernel->thread;
    for (int is_backwards = launch.is_backwards;;) {
        int first = WARP * (is_backwards ? launch.warps - 1 - launch.warp : launch.warp);
        while (launch.lane < WARP) {
            int t = first + (is_backwards ? WARP - 1 - launch.lane : launch.lane);
            launch.lane++;
            if (t < launch.count && threads[t].state <= READY) {
                at->thread = threads[t].index;
                return launch.current = t;
            }
        }
        launch.lane = 0;
        if (exchange(first) || ++launch.warp < launch.warps) continue;
        launch.warp = 0;
        if (release()) continue;
        if (!step(&at->block.x, at->blocks.x, is_backwards) && !step(&at->block.y, at->blocks.y, is_backwards) &&
            !step(&at->block.z, at->blocks.z, is_backwards))
            return NONE;
        begin_block();
    }
}

static _Noreturn __attribute__((noinline)) void jump(void **to) { __builtin_longjmp(to, 1); }

static void work(void);

// Leaves for the thread that was picked, on its own fiber if it has begun, or else on an idle or a new one.
static _Noreturn __attribute__((noinline)) void leave_for(int t) {
    if (t == NONE) jump(launch.finish);
    if (threads[t].state == READY) jump(threads[t].fiber->resume);
    if (idle_count) jump((threads[t].fiber = idle[--idle_count])->resume);
    struct fiber *fiber = threads[t].fiber = &fibers[made++];
    if (!fiber->stack) {
        fiber->stack = mmap(0, GUARD + STACK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (fiber->stack == MAP_FAILED || mprotect(fiber->stack += GUARD, STACK, PROT_READ | PROT_WRITE)) abort();
    }
    static ucontext_t context;
    getcontext(&context);
    // Stacks that all began at one offset would share a few lines of the cache.
    context.uc_stack = (stack_t){.ss_sp = fiber->stack, .ss_size = STACK - made % 64 * 320};
    makecontext(&context, work, 0);
    setcontext(&context);
    abort();
}

static __attribute__((noinline)) void suspend(void **resume, int t) {
    if (!__builtin_setjmp(resume)) leave_for(t);
}

static void work(void) {
    for (struct fiber *self = threads[launch.current].fiber;;) {
        launch.kernel->run(launch.argument);
        threads[launch.current].state = DONE;
        int next = pick();
        if (next != NONE && threads[next].state == NEW) {
            threads[next].fiber = self;
        } else {
            idle[idle_count++] = self;
            suspend(self->resume, next);
        }
    }
}

static void wait_at(enum state state, int line) {
    int self = launch.current;
    threads[self].state = state;
    threads[self].line = line;
    int next = pick();
    if (next != self) suspend(threads[self].fiber->resume, next);
}

static void barrier(int line) { wait_at(AT_BARRIER, line); }

static unsigned long long shuffle(unsigned long long value, int lanes, int line) {
    threads[launch.current].given = value;
    threads[launch.current].lanes = lanes & (WARP - 1);
    wait_at(AT_SHUFFLE, line);
    return threads[launch.current].taken;
}

static void narrow_shared(struct emulated_kernel *kernel) {
    while (kernel->shared < kernel->shared_end && (unsigned char)*kernel->shared == POISON) kernel->shared++;
    while (kernel->shared < kernel->shared_end && (unsigned char)kernel->shared_end[-1] == POISON) kernel->shared_end--;
    kernel->has_run = 1;
}

// Returns 0, or the driver's code for what went wrong, with a message.
int emulated_launch(struct emulated_kernel *kernel, const void *argument, const struct emulated_dim3 *blocks,
                    const struct emulated_dim3 *size, int is_backwards, char *message, size_t room) {
    struct emulated_dim3 first = {0, 0, 0}, last = {blocks->x - 1, blocks->y - 1, blocks->z - 1}, index = first;
    *kernel->thread = (struct emulated_thread){first, is_backwards ? last : first, *size, *blocks, barrier, shuffle, trap};
    launch.kernel = kernel, launch.argument = argument, launch.is_backwards = is_backwards;
    launch.count = size->x * size->y * size->z, launch.warps = (launch.count + WARP - 1) / WARP;
    launch.message = message, launch.room = room, launch.host = pthread_self(), launch.code = 0;
    for (int t = 0; t < launch.count; t++) {
        threads[t].index = index;
        if (!step(&index.x, size->x, 0) && !step(&index.y, size->y, 0)) index.z++;
    }
    if (sigsetjmp(launch.failure, 0)) {
        // The fibers stopped anywhere, and begin afresh.
        made = idle_count = 0;
    } else {
        launch.is_running = 1;
        begin_block();
        suspend(launch.finish, pick());
        if (!launch.kernel->has_run) narrow_shared(launch.kernel);
    }
    launch.is_running = 0;
    return launch.code;
}

static struct sigaction before[NSIG];
static char *device_start, *device_end;

static void on_fault(int number, siginfo_t *info, void *context) {
    char *address = info->si_addr, why[96];
    (void)context;
    if (launch.is_running && pthread_equal(launch.host, pthread_self())) {
        if (number == SIGFPE) trap(EMULATED_LAUNCH_FAILED, "an integer division whose result is undefined", 0);
        snprintf(why, sizeof why, "an access to %p, which is not memory of this GPU", (void *)address);
        trap(EMULATED_ILLEGAL_ADDRESS, why, 0);
    }
    static const char words[] = "emulator: refused: the host touched device memory\n";
    if (address >= device_start && address < device_end && write(2, words, sizeof words - 1) < 0) abort();
    // The instruction runs again, and meets whoever had the signal before.
    sigaction(number, &before[number], 0);
}

// Turns a kernel's faults into errors, and explains the host's within this range of addresses.
void emulated_catch_faults(char *start, size_t length) {
    device_start = start, device_end = start + length;
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    sigaction(SIGSEGV, &action, &before[SIGSEGV]);
    sigaction(SIGFPE, &action, &before[SIGFPE]);
}
