/* Each TEST runs in a process of its own. A failed check, on any thread, ends that process. */
#pragma once

#include <inttypes.h>
#include <stdbool.h>
#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

void add_test(const char *name, void (*run)(void));

#define TEST(name)                                                                     \
  static void name(void);                                                              \
  __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); } \
  static void name(void)

/* What this thread is doing, for the message of a check that fails. */
__attribute__((format(printf, 1, 2))) void doing(const char *format, ...);

__attribute__((format(printf, 3, 4))) _Noreturn void fail_at(const char *file, int line,
                                                             const char *format, ...);
_Noreturn void skip(const char *reason);

#define CHECK_THAT(condition, ...) \
  ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, __VA_ARGS__))
#define CHECK(condition) CHECK_THAT(condition, "not true: %s", #condition)

#define CHECK_EQUAL(actual, expected)                                                       \
  do {                                                                                      \
    uint64_t is = (uint64_t)(actual);                                                       \
    uint64_t should_be = (uint64_t)(expected);                                              \
    CHECK_THAT(is == should_be, "%s is %" PRIu64 ", not %" PRIu64, #actual, is, should_be); \
  } while (0)

#define CHECK_CONTAINS(text, part) \
  CHECK_THAT(strstr(text, part), "\"%s\" does not contain \"%s\"", text, part)
