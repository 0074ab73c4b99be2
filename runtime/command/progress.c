#include "runtime/command/progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define BAR_SECONDS 0.1
#define LINE_SECONDS 10.0
#define CLEAR_LINE "\r\x1b[K"

enum { BAR_WIDTH = 20, USUAL_COLUMNS = 80 };

MlrtPhrase mlrt_seconds_phrase(double seconds) {
    if (seconds < 1e-3)
        return mlrt_phrase("%.1f us", seconds * 1e6);
    if (seconds < 1)
        return mlrt_phrase("%.2f ms", seconds * 1e3);
    if (seconds < 60)
        return mlrt_phrase("%.2f s", seconds);
    int64_t whole = (int64_t)MIN(seconds, 1e15);
    return mlrt_phrase("%" PRId64 ":%02d:%02d", whole / 3600, (int)(whole / 60 % 60),
                       (int)(whole % 60));
}

static void schedule_report(MlrtProgress *progress, double now) {
    progress->report_time = now + (progress->is_terminal ? BAR_SECONDS : LINE_SECONDS);
}

MlrtProgress mlrt_start_progress(int64_t step, int64_t total_steps) {
    const char *terminal = getenv("TERM");
    MlrtProgress progress = {
        .is_terminal = isatty(STDERR_FILENO) && !(terminal && !strcmp(terminal, "dumb")),
        .first_step = step,
        .step = step,
        .total_steps = total_steps,
        .start_time = mlrt_now(),
    };
    schedule_report(&progress, progress.start_time);
    return progress;
}

static MlrtPhrase status(const MlrtProgress *progress, double now, bool is_last) {
    is_last |= progress->step == progress->total_steps;
    double elapsed = now - progress->start_time;
    double rate = (double)(progress->step - progress->first_step) / elapsed;
    double left = (double)(progress->total_steps - progress->step) / rate;
    return mlrt_phrase("step %" PRId64 "/%" PRId64 "  loss %.4g  %.*f steps/s  %s%s",
                       progress->step, progress->total_steps, progress->loss, rate < 100 ? 2 : 0,
                       rate, mlrt_seconds_phrase(is_last ? elapsed : left).text,
                       is_last ? "" : " left");
}

static void draw_bar(MlrtProgress *progress, double now) {
    char bar[BAR_WIDTH + 1] = "";
    for (int i = 0; i < BAR_WIDTH; i++)
        bar[i] = (i + 1) * progress->total_steps <= BAR_WIDTH * progress->step ? '#' : '.';
    struct winsize size;
    int columns =
        !ioctl(STDERR_FILENO, TIOCGWINSZ, &size) && size.ws_col ? size.ws_col : USUAL_COLUMNS;
    fprintf(stderr, CLEAR_LINE "%.*s", columns - 1,
            mlrt_phrase("[%s] %s", bar, status(progress, now, false).text).text);
    progress->is_bar_shown = true;
}

void mlrt_advance_progress(MlrtProgress *progress, double loss) {
    progress->step++;
    progress->loss = loss;
    double now = mlrt_now();
    if (now < progress->report_time)
        return;
    schedule_report(progress, now);
    if (progress->is_terminal)
        draw_bar(progress, now);
    else
        fprintf(stderr, "%s\n", status(progress, now, false).text);
}

void mlrt_clear_progress(MlrtProgress *progress) {
    if (progress->is_bar_shown)
        fputs(CLEAR_LINE, stderr);
    progress->is_bar_shown = false;
}

void mlrt_finish_progress(MlrtProgress *progress) {
    mlrt_clear_progress(progress);
    if (progress->step > progress->first_step)
        fprintf(stderr, "%s\n", status(progress, mlrt_now(), true).text);
}
