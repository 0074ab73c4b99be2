/* Finds races and reads of unwritten memory. Each word keeps a stamp of its last write and of its
 * last reads. A stamp names a thread and a tick, and the timeline ticks at every task, block and
 * barrier, so a few comparisons tell whether something orders that access before the present one.
 */
#pragma once

#include "tests/simulated_gpu/driver/streams.h"

/* Bits 0-9 are the thread, 10 and 11 say that others did the same, and the rest is the tick. */
typedef uint32_t Stamp;

enum { NEVER = 0, LONG_AGO = 1, OTHER_LANES = 1 << 10, OTHER_WARPS = 1 << 11, TICK = 1 << 12 };
/* In place of a word's writer: its bytes have stamps of their own. */
#define SPLIT UINT32_MAX

typedef struct {
    Stamp *writers, *readers;
} Stamps;

typedef struct {
    Stamps words, bytes;
} Shadow;

typedef struct {
    Stamp settled; /* all before it is ordered before the present task, in whichever stream */
    Stamp task, block, interval; /* when each began; a block's barriers bound its intervals */
} Timeline;

extern Timeline timeline;

typedef enum {
    ACCESS_READ, /* or an atomic operation: both conflict with plain writes, and not with their kind
                  */
    ACCESS_WRITE,
    ACCESS_REWRITE, /* a write of the value that is there, which other writers cannot notice */
} Access;

typedef enum { SAFE, UNWRITTEN, RACE_IN_BLOCK, RACE_OF_BLOCKS, RACE_OF_STREAMS } Hazard;

void timeline_begin_work(int stream, const Clock *after);
void timeline_begin_task(void);
void timeline_begin_block(void);
void timeline_begin_interval(void);
Stamp timeline_tick(void);

/* How much room the stamps of `bytes` of memory take, and their layout in that zeroed room. */
size_t shadow_size(size_t bytes);
Shadow shadow_at(void *room, size_t bytes);
void shadow_clear(const Shadow *shadow, size_t bytes);
void shadow_assume_written(const Shadow *shadow, size_t bytes);
/* Turns every stamp into LONG_AGO, so that ticks can be used again. */
void shadow_age(const Shadow *shadow, size_t bytes);
void shadow_split(const Shadow *shadow, size_t word);
bool shadow_is_written(const Shadow *shadow, size_t offset);
void shadow_forget(const Shadow *shadow, size_t offset, size_t bytes);

/* Records an access by the thread `mine`, and returns the worst that it met. */
Hazard track(const Shadow *shadow, size_t offset, size_t bytes, Access access, Stamp mine);
const char *hazard_text(Hazard hazard);

/* The usual case, without branches, so that loops over it vectorize. 0 decides nothing. */
INLINE uint32_t plainly_before(Timeline time, Stamp earlier, Stamp mine) {
    return (earlier < time.settled) | (earlier - time.block < time.interval - time.block) |
           (earlier == mine);
}

INLINE uint32_t plainly_readable(Timeline time, Stamp writer, Stamp mine) {
    return (writer != NEVER) & plainly_before(time, writer, mine);
}

INLINE uint32_t plainly_writable(Timeline time, Stamp writer, Stamp reader, Stamp mine) {
    return plainly_before(time, writer, mine) & plainly_before(time, reader, mine);
}

/* One stamp for both accesses, which conflicts with whatever either does in this task. */
INLINE Stamp joined(Timeline time, Stamp earlier, Stamp mine) {
    Stamp difference = earlier ^ mine;
    Stamp lanes =
        (((difference & (OTHER_LANES | 31)) != 0) & (difference < TICK)) ? OTHER_LANES : 0;
    Stamp warps = difference & (OTHER_WARPS | (31 << 5)) ? OTHER_WARPS : 0;
    Stamp together = mine | (earlier >= time.interval ? lanes | warps : 0);
    return earlier - time.task < time.block - time.task ? earlier : together;
}

/* Records `count` words or bytes at once, number i for the thread `mine + (i >> shift)`, if all of
 * them are plainly safe. Otherwise it changes nothing, and track() has to decide. */
INLINE bool track_plain(Stamps stamps, size_t first, uint32_t count, bool writes, Stamp mine,
                        uint32_t shift) {
    const Timeline time = timeline;
    Stamp *writers = stamps.writers + first, *readers = stamps.readers + first;
    uint32_t plain = 1;
    if (writes) {
#pragma omp simd reduction(& : plain)
        for (uint32_t i = 0; i < count; i++)
            plain &= plainly_writable(time, writers[i], readers[i], mine + (i >> shift));
        if (!plain)
            return false;
#pragma omp simd
        for (uint32_t i = 0; i < count; i++)
            writers[i] = mine + (i >> shift);
        return true;
    }
#pragma omp simd reduction(& : plain)
    for (uint32_t i = 0; i < count; i++)
        plain &= plainly_readable(time, writers[i], mine + (i >> shift));
    if (!plain)
        return false;
#pragma omp simd
    for (uint32_t i = 0; i < count; i++)
        readers[i] = joined(time, readers[i], mine + (i >> shift));
    return true;
}
