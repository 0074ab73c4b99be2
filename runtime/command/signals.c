#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include "runtime/command/cuts.h"

/* A handler has no other way to tell. Only a binary links this file, and a library never does. */
static volatile sig_atomic_t interruption;
static volatile sig_atomic_t log_descriptor = -1;

/* How long an interrupted command waits for the reader of a full pipe. */
enum { GRACE_SECONDS = 1 };

static void handle(int number, void (*handler)(int)) {
    sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
}

/* The write that is blocked on it restarts after the handler, and then goes to /dev/null. */
static void discard_if_full(int descriptor) {
    if (descriptor < 0 || poll(&(struct pollfd){descriptor, .events = POLLOUT}, 1, 0) != 0)
        return;
    int sink = open("/dev/null", O_WRONLY);
    dup2(sink, descriptor);
    close(sink);
}

static void discard_full_streams(int number) {
    int saved = errno;
    (void)number;
    discard_if_full(STDOUT_FILENO);
    discard_if_full(STDERR_FILENO);
    discard_if_full(log_descriptor);
    alarm(GRACE_SECONDS);
    errno = saved;
}

static void ask_to_stop(int number) {
    if (interruption)
        return;
    interruption = number;
    handle(SIGALRM, discard_full_streams);
    alarm(GRACE_SECONDS);
}

/* Reading a mapped file has no other way to fail. */
static void report_lost_file(int number, siginfo_t *fault, void *context) {
    static const char message[] =
        "\nerror: a file was cut short, or its disk failed, while it was being read\n";
    (void)number;
    (void)context;
    if (mlrt_absorb_cut(fault->si_addr))
        return;
    (void)!write(STDERR_FILENO, message, sizeof message - 1);
    _exit(1);
}

void mlrt_catch_signals(void) {
    static const int stops[] = {SIGINT, SIGTERM, SIGHUP};
    for (int i = 0; i < MLRT_COUNT_OF(stops); i++) {
        /* nohup, and `&` in a script, shield a job by ignoring one. */
        struct sigaction old;
        if (!sigaction(stops[i], NULL, &old) && old.sa_handler != SIG_IGN)
            handle(stops[i], ask_to_stop);
    }
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = report_lost_file, .sa_flags = SA_SIGINFO},
              NULL);
    handle(SIGXFSZ, SIG_IGN); /* a write past the limit then fails like any other */
}

void mlrt_survive_closed_pipes(void) {
    handle(SIGPIPE, SIG_IGN);
}

void mlrt_set_log_descriptor(int descriptor) {
    log_descriptor = descriptor;
}

int mlrt_interruption(void) {
    return interruption;
}

void mlrt_end_by_signal(int number) {
    handle(number, SIG_DFL);
    raise(number);
}
