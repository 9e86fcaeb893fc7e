/* Ways into the library under test, through TCCL_STEP_HOOK and the linker's --wrap. */
#pragma once

/* If set, called between any two steps of the protocol: on any thread, and on this one. */
extern void (*at_every_step)(void);
extern _Thread_local void (*at_own_step)(void);

/* Each counts down on this thread, and the event that takes it to zero goes wrong. */
extern _Thread_local unsigned allocations_until_failure;
extern _Thread_local unsigned calls_until_wrong_output;
