/* Makes `fork` wait for the library's calls, so that a child inherits no lock and no half step. */
#pragma once

/* Gives how many forks lie between the first handle and this process. Calls must not nest. */
int mlrt_hold_forks(void);
void mlrt_allow_forks(void);
