/* The process's groups, and the thread that watches over them. It makes no CUDA call, so nothing
 * that waits for a GPU can keep it from ending that wait. */
#ifndef TCCL_GROUP_SERVICE_H
#define TCCL_GROUP_SERVICE_H

#include "group/group.h"

/* From here on, tccl_forks counts. */
void tccl_prepare_for_forks(void);

/* Starts the links and the library's threads, unless they run. They last as long as the process. */
tccl_status tccl_service_start(tccl_endpoint *own);

/* From here on the group gets its notes and is watched. */
void tccl_service_add(tccl_group *group);

/* No library thread touches the group after this, and mappings that only it needed await a trim. */
void tccl_service_remove(tccl_group *group);

/* The group that a note is for, or NULL. On the mapping thread it lives until that note is done. */
tccl_group *tccl_service_find(const tccl_note *note);

/* Whether any group has a rank in that process. */
bool tccl_service_knows(uint64_t process);

/* Whether a group has seen the process of this rank of the job die. */
bool tccl_service_saw_die(int64_t job_rank);

/* A thread that takes no signals but its own faults, so that they reach the application's. */
tccl_status tccl_start_thread(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument);

#endif
