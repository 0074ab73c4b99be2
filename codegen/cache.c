#include "codegen/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "codegen/workspace.h"

enum { KEPT_SECONDS = 30 * 24 * 60 * 60 };

static _Noreturn void no_cache(Context *ctx, const char *reason) {
    add_help(ctx,
             report_error(ctx, CODE_FILE, (Span){0}, "there is no cache to build in: %s", reason),
             "set XDG_CACHE_HOME to a folder that you can write");
    context_abandon(ctx);
}

const char *cache_folder(Context *ctx, const char *name) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    char *path;
    if (cache && *cache == '/') /* the XDG specification has a relative path ignored */
        path = arena_printf(ctx->arena, "%s/mlower/%s/", cache, name);
    else if (home && *home)
        path = arena_printf(ctx->arena, "%s/.cache/mlower/%s/", home, name);
    else
        no_cache(ctx, "HOME is not set");

    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(path, 0700) != 0 && errno != EEXIST)
            no_cache(ctx, arena_printf(ctx->arena, "`%s`: %s", path, strerror(errno)));
        *slash = '/';
    }
    return path;
}

/* A file's time is that of its last use. */
static void remove_stale(const char *path) {
    DIR *folder = opendir(path);
    if (!folder)
        return;
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat status;
        if (fstatat(dirfd(folder), entry->d_name, &status, 0) == 0 &&
            status.st_mtime < time(NULL) - KEPT_SECONDS)
            unlinkat(dirfd(folder), entry->d_name, 0);
    }
    closedir(folder);
}

bool cache_has(Context *ctx, const char *path) {
    utimensat(AT_FDCWD, path, NULL, 0);
    if (access(path, R_OK) == 0)
        return true;
    remove_stale(folder_of(ctx->arena, path));
    return false;
}
