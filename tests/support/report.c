#include "support/report.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_COMPLAINTS_SHOWN = 8 };

static char scene[400];
static int complaints;

void set_scene(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(scene, sizeof scene, format, arguments);
  va_end(arguments);
}

static void print_line(const char *prefix, const char *format, va_list arguments) {
  fputs(prefix, stdout);
  vprintf(format, arguments);
  putchar('\n');
}

static void print_complaint(const char *format, va_list arguments) {
  if (scene[0]) printf("  %s\n", scene);
  scene[0] = '\0';
  print_line("    ", format, arguments);
}

void complain(const char *format, ...) {
  if (++complaints > MOST_COMPLAINTS_SHOWN) return;
  va_list arguments;
  va_start(arguments, format);
  print_complaint(format, arguments);
  va_end(arguments);
}

void give_up(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  print_complaint(format, arguments);
  va_end(arguments);
  _Exit(EXIT_FAILURE);
}

void skip_because(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  print_line("skipped: ", format, arguments);
  va_end(arguments);
  skip();
  abort();
}

int fail_on_complaints(void **state) {
  (void)state;
  const int count = complaints;
  if (count > MOST_COMPLAINTS_SHOWN) printf("    and %d more\n", count - MOST_COMPLAINTS_SHOWN);
  complaints = 0;
  scene[0] = '\0';
  return count ? -1 : 0;
}
