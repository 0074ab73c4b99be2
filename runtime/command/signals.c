#include <signal.h>
#include <unistd.h>

#include "runtime/command/cuts.h"

/* A handler has no other way to tell. Only a binary links this file, and a library never does. */
static volatile sig_atomic_t interruption;

static void ask_to_stop(int number) {
    if (!interruption)
        interruption = number;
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

static void handle(int number, void (*handler)(int)) {
    sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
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
    /* These then come back as the errors of writes. */
    handle(SIGPIPE, SIG_IGN);
    handle(SIGXFSZ, SIG_IGN);
}

int mlrt_interruption(void) {
    return interruption;
}

void mlrt_end_by_signal(int number) {
    handle(number, SIG_DFL);
    raise(number);
}
