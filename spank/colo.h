/* The slurm-colo SPANK plugin: what its files share. */
#ifndef COLO_H
#define COLO_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

#include <slurm/spank.h>

#pragma GCC visibility push(hidden)

/* ending.c */
void ending_task_exit(spank_t spank);

/* logs.c */
void logs_begin(spank_t spank);

/* preload.c */
void preload_remove(spank_t spank);
void preload_add(spank_t spank);

/* shm.c */
const char *shm_task_file(void);

/* options.c */
void options_forget_inherited(void);
int options_register(spank_t spank);
int options_submit(spank_t spank);
bool options_colo(void);

/* filter.c */
#define KEPT "SLURM_COLO_" /* srun passes on a name that begins so under any --export */
extern const char *const request_variables[]; /* each without its SLURM_ */
void filter_begin(void);
void filter_hide_request(void);
bool filter_offers_default(void);
void filter_end(spank_t spank);

/* step.c */
void step_begin(spank_t spank, const char *run_dir);
void step_note_script(void);
void step_end(spank_t spank);
FILE *step_open(const char *name, const char *mode);
const char *step_turns(void);
bool step_is_batch(void);
bool step_speaks(spank_t spank);

/* task.c */
void task_note_gpus(spank_t spank);
void task_prepare(spank_t spank);

#pragma GCC visibility pop

#endif
