/* Counts sectors and bank conflicts, and writes them as JSON at exit. */
#include "tests/simulated_gpu/ptx/traffic.h"

#include "ir/table.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { SECTOR_BYTES = 32, SHARED_BANKS = 32 };

struct Traffic {
    const char *kernel;
    uint64_t used_bytes, sector_bytes, shared_requests, bank_conflicts;
};

static Arena arena;
static Table by_name = {.arena = &arena};
static VEC(Traffic *) kernels;

Traffic *traffic_of(const char *kernel) {
    if (!gpu.settings.traffic_path)
        return NULL;
    Traffic *traffic = table_get(&by_name, kernel);
    if (!traffic) {
        traffic = NEW(&arena, Traffic);
        traffic->kernel = arena_printf(&arena, "%s", kernel);
        table_set(&by_name, kernel, traffic);
        VEC_PUSH(&arena, kernels, traffic);
    }
    return traffic;
}

/* The lanes that are the first to reach their unit of `bytes`. */
static Lanes distinct(const uint64_t addresses[LANES], Lanes lanes, uint32_t bytes) {
    Lanes firsts = 0;
    EACH_LANE (lane, lanes) {
        bool seen = false;
        EACH_LANE (other, firsts)
            seen |= (addresses[other] ^ addresses[lane]) < bytes;
        firsts |= (Lanes)!seen << lane;
    }
    return firsts;
}

/* Shared memory serves 128 bytes at a time: a warp of words, half a warp of pairs, a quarter of
 * quads. Each further word that such a part wants from one bank is a conflict. */
static uint64_t conflicts(const uint64_t addresses[LANES], Lanes lanes, uint32_t bytes) {
    uint32_t unit = MAX(bytes, 4), width = 4 * SHARED_BANKS / unit;
    uint64_t total = 0;
    for (uint32_t first = 0; first < LANES; first += width) {
        int words[SHARED_BANKS] = {0}, most = 1;
        EACH_LANE (lane,
                   distinct(addresses, lanes & UINT32_MAX >> (LANES - width) << first, unit)) {
            int count = ++words[addresses[lane] / 4 % SHARED_BANKS];
            most = MAX(most, count);
        }
        total += (uint64_t)most - 1;
    }
    return total;
}

void count_traffic(Traffic *traffic, bool shared, const uint64_t addresses[LANES], Lanes lanes,
                   uint32_t bytes) {
    if (shared) {
        traffic->shared_requests++;
        traffic->bank_conflicts += conflicts(addresses, lanes, bytes);
    } else {
        Lanes places = distinct(addresses, lanes, bytes);
        traffic->used_bytes += bytes * (uint64_t)__builtin_popcount(places);
        traffic->sector_bytes +=
            SECTOR_BYTES * (uint64_t)__builtin_popcount(distinct(addresses, places, SECTOR_BYTES));
    }
}

__attribute__((destructor)) static void write_traffic(void) {
    FILE *file = open_report(gpu.settings.traffic_path);
    if (!file)
        return;
    fputc('{', file);
    VEC_EACH (item, kernels) {
        const Traffic *traffic = *item;
        fprintf(file,
                "%s\n  \"%s\": {\"used_bytes\": %" PRIu64 ", \"sector_bytes\": %" PRIu64
                ", \"shared_requests\": %" PRIu64 ", \"bank_conflicts\": %" PRIu64 "}",
                item == kernels.items ? "" : ",", traffic->kernel, traffic->used_bytes,
                traffic->sector_bytes, traffic->shared_requests, traffic->bank_conflicts);
    }
    fputs("\n}\n", file);
    fclose(file);
}
