#include <signal.h>
#include <unistd.h>

#include "runtime/command/command.h"

/* A handler has no other way to tell. Only a binary links this file, and a library never does. */
static volatile sig_atomic_t interruption;

static void ask_to_stop(int number) {
    if (!interruption)
        interruption = number;
}

/* Reading a mapped file has no other way to fail. */
static void report_lost_file(int number) {
    static const char message[] =
        "\nerror: a file was cut short, or its disk failed, while it was being read\n";
    (void)number;
    (void)!write(STDERR_FILENO, message, sizeof message - 1);
    _exit(1);
}

static void handle(int number, void (*handler)(int)) {
    sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
}

void mlrt_catch_signals(void) {
    handle(SIGINT, ask_to_stop);
    handle(SIGTERM, ask_to_stop);
    struct sigaction hangup;
    if (!sigaction(SIGHUP, NULL, &hangup) && hangup.sa_handler != SIG_IGN) /* not under nohup */
        handle(SIGHUP, ask_to_stop);
    handle(SIGBUS, report_lost_file);
    /* These then come back as the errors of writes. */
    handle(SIGPIPE, SIG_IGN);
    handle(SIGXFSZ, SIG_IGN);
}

int mlrt_interruption(void) {
    return interruption;
}
