/* The timeline, and the full rules for which accesses are ordered. */
#include "tests/simulated_gpu/driver/memory.h"

#include <stdlib.h>
#include <string.h>

enum { TICKS = 1 << 20 };

Timeline timeline;

static struct {
    uint32_t tick;
    uint64_t ticks_reused; /* add it to a tick to count from the start of the process */
    int stream;
    uint8_t stream_of_tick[TICKS];
    Stamp unordered_from[MAX_STREAMS];
    struct {
        uint64_t *ticks; /* at which each piece of the stream's work began */
        uint32_t count;
    } starts[MAX_STREAMS];
} history;

Stamp timeline_tick(void) {
    if (++history.tick == TICKS - 1)
        FAULT("a block passed more than %d barriers", TICKS / 4);
    history.stream_of_tick[history.tick] = (uint8_t)history.stream;
    return history.tick * TICK;
}

static void note_start(int stream) {
    uint64_t **ticks = &history.starts[stream].ticks;
    uint32_t count = history.starts[stream].count++;
    if ((count & (count - 1)) == 0) {
        uint64_t *grown = realloc(*ticks, 2 * (count + 1) * sizeof *grown);
        if (!grown)
            FAULT("the host is out of memory");
        *ticks = grown;
    }
    (*ticks)[count] = history.ticks_reused + history.tick + 1;
}

void timeline_begin_work(int stream, const Clock *after) {
    for (int s = 0; s < MAX_STREAMS; s++) {
        history.unordered_from[s] = UINT32_MAX;
        if (after->count[s] < history.starts[s].count) {
            uint64_t start = history.starts[s].ticks[after->count[s]];
            uint64_t tick = start > history.ticks_reused ? start - history.ticks_reused : 1;
            history.unordered_from[s] = (Stamp)tick * TICK;
        }
    }
    history.stream = stream;
    note_start(stream);
}

void timeline_begin_task(void) {
    timeline_begin_block();
    timeline.settled = timeline.task = timeline.block;
    for (int s = 0; s < MAX_STREAMS; s++)
        timeline.settled = MIN(timeline.settled, history.unordered_from[s]);
}

/* Forgets who did what. A race between an access before this and one after it goes unseen. */
static void reuse_ticks(void) {
    age_all_memory();
    history.ticks_reused += history.tick;
    history.tick = 0;
    timeline.settled = timeline.task = TICK;
}

void timeline_begin_block(void) {
    if (history.tick > TICKS / 4 * 3)
        reuse_ticks();
    timeline.block = timeline.interval = timeline_tick();
}

void timeline_begin_interval(void) {
    timeline.interval = timeline_tick();
}

static size_t words_in(size_t bytes) {
    return (bytes + 3) / 4;
}

size_t shadow_size(size_t bytes) {
    return (2 + 2 * 4) * words_in(bytes) * sizeof(Stamp);
}

Shadow shadow_at(void *room, size_t bytes) {
    Stamp *stamps = room;
    size_t words = words_in(bytes);
    return (Shadow){{stamps, stamps + words}, {stamps + 2 * words, stamps + 6 * words}};
}

void shadow_clear(const Shadow *shadow, size_t bytes) {
    memset(shadow->words.writers, 0, words_in(bytes) * sizeof(Stamp));
    memset(shadow->words.readers, 0, words_in(bytes) * sizeof(Stamp));
}

void shadow_assume_written(const Shadow *shadow, size_t bytes) {
    for (size_t word = 0; word < words_in(bytes); word++)
        shadow->words.writers[word] = LONG_AGO;
}

/* It writes only what changes, which leaves untouched pages free. */
static void age(Stamps stamps, size_t i) {
    if (stamps.writers[i] > LONG_AGO)
        stamps.writers[i] = LONG_AGO;
    if (stamps.readers[i] != NEVER)
        stamps.readers[i] = NEVER;
}

void shadow_age(const Shadow *shadow, size_t bytes) {
    for (size_t word = 0; word < words_in(bytes); word++)
        if (shadow->words.writers[word] == SPLIT)
            for (size_t i = 0; i < 4; i++)
                age(shadow->bytes, 4 * word + i);
        else
            age(shadow->words, word);
}

void shadow_split(const Shadow *shadow, size_t word) {
    if (shadow->words.writers[word] == SPLIT)
        return;
    for (size_t i = 4 * word; i < 4 * word + 4; i++) {
        shadow->bytes.writers[i] = shadow->words.writers[word];
        shadow->bytes.readers[i] = shadow->words.readers[word];
    }
    shadow->words.writers[word] = SPLIT;
}

bool shadow_is_written(const Shadow *shadow, size_t offset) {
    Stamp writer = shadow->words.writers[offset / 4];
    return (writer == SPLIT ? shadow->bytes.writers[offset] : writer) != NEVER;
}

void shadow_forget(const Shadow *shadow, size_t offset, size_t bytes) {
    for (size_t end = offset + bytes; offset < end;)
        if (offset % 4 == 0 && end - offset >= 4) {
            shadow->words.writers[offset / 4] = NEVER;
            offset += 4;
        } else {
            shadow_split(shadow, offset / 4);
            shadow->bytes.writers[offset++] = NEVER;
        }
}

static Hazard order(Stamp earlier, Stamp mine) {
    if (plainly_before(timeline, earlier, mine))
        return SAFE;
    if (earlier < timeline.task) {
        int stream = history.stream_of_tick[earlier / TICK];
        return earlier < history.unordered_from[stream] ? SAFE : RACE_OF_STREAMS;
    }
    if (earlier < timeline.block)
        return RACE_OF_BLOCKS;
    /* Within an interval, only a warp's own barrier gives it a later tick. */
    bool same_warp = ((earlier ^ mine) & (OTHER_WARPS | (31 << 5))) == 0;
    return same_warp && earlier / TICK < mine / TICK ? SAFE : RACE_IN_BLOCK;
}

static Hazard track_cell(Stamps stamps, size_t i, Access access, Stamp mine) {
    Stamp *writer = &stamps.writers[i], *reader = &stamps.readers[i];
    Hazard hazard = order(*writer, mine);
    if (access != ACCESS_READ) {
        bool unnoticed = access == ACCESS_REWRITE && hazard != RACE_OF_STREAMS;
        *writer = hazard ? joined(timeline, *writer, mine) : mine;
        return hazard && !unnoticed ? hazard : order(*reader, mine);
    }
    *reader = joined(timeline, *reader, mine);
    return *writer == NEVER ? UNWRITTEN : hazard;
}

static Hazard track_part_of_word(const Shadow *shadow, size_t offset, size_t bytes, Access access,
                                 Stamp mine) {
    size_t word = offset / 4;
    if (bytes == 4 && shadow->words.writers[word] != SPLIT)
        return track_cell(shadow->words, word, access, mine);
    shadow_split(shadow, word);
    Hazard worst = SAFE;
    for (size_t i = offset; i < offset + bytes; i++) {
        Hazard hazard = track_cell(shadow->bytes, i, access, mine);
        worst = MAX(worst, hazard);
    }
    if (bytes == 4 && access == ACCESS_WRITE) {
        shadow->words.writers[word] = mine;
        shadow->words.readers[word] = NEVER;
    }
    return worst;
}

Hazard track(const Shadow *shadow, size_t offset, size_t bytes, Access access, Stamp mine) {
    bool writes = access != ACCESS_READ;
    Hazard worst = SAFE;
    bool may_be_plain = bytes > 16 && bytes < INT32_MAX;
    for (size_t end = offset + bytes, part; offset < end; offset += part) {
        if (may_be_plain && offset % 4 == 0) {
            may_be_plain = false;
            part = (end - offset) / 4 * 4;
            if (track_plain(shadow->words, offset / 4, (uint32_t)part / 4, writes, mine, 31))
                continue;
        }
        part = MIN(4 - offset % 4, end - offset);
        Hazard hazard = track_part_of_word(shadow, offset, part, access, mine);
        worst = MAX(worst, hazard);
    }
    return worst;
}

const char *hazard_text(Hazard hazard) {
    switch (hazard) {
    case SAFE: break;
    case UNWRITTEN: return "uninitialized read";
    case RACE_IN_BLOCK: return "race with another thread of the block (a barrier is missing)";
    case RACE_OF_BLOCKS: return "race with another block";
    case RACE_OF_STREAMS: return "race with work in another stream (an event is missing)";
    }
    return "no hazard";
}
