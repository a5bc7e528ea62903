/* Failures that let a test go on, so that one run names every result that is off. */
#ifndef TESTS_REPORT_H
#define TESTS_REPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#define PRINTF_LIKE __attribute__((format(printf, 1, 2)))

/* Says what is being tried. It is printed above the first complaint that follows. */
PRINTF_LIKE void set_scene(const char *format, ...);

PRINTF_LIKE void complain(const char *format, ...);

/* Complains and ends the program. */
PRINTF_LIKE _Noreturn void give_up(const char *format, ...);

/* Call it before allocating anything. */
PRINTF_LIKE _Noreturn void skip_because(const char *format, ...);

/* A teardown that fails the test if anything complained. */
int fail_on_complaints(void **state);

#define TEST(function) cmocka_unit_test_teardown(function, fail_on_complaints)

#endif
