/* What the rest of the C API may ask of a group. Only group.c sees its struct. */
#pragma once

#include "comm/engines.h"

const tccl_member *tccl_member_of(const tccl_group *group);
tccl_failure *tccl_failure_of(tccl_group *group);
tccl_engine *tccl_engine_of(const tccl_group *group, tccl_engine_kind kind);
tccl_engine_state tccl_state_of(const tccl_group *group, tccl_engine_kind kind);

/* Whether no rank will use a GPU. */
bool tccl_is_host_only(const tccl_group *group);

/* A forked child has none of the group's threads, and must not speak for its parent. */
tccl_status tccl_require_own(const tccl_group *group);

/* That, and tccl_engines_ready. */
tccl_status tccl_require_ready(tccl_group *group, tccl_engine_kind kind);

/* A caller's config, which may be of another version, as this version has it. */
tccl_status tccl_read_config(const tccl_group_config *config, tccl_group_config *known);

/* Makes it a rank of a tccl_local_group, before its CUDA engine opens. */
void tccl_make_local(tccl_group *group);
