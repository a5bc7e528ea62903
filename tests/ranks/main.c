/* mpirun -n RANKS tests [SUITE or SUITE/TEST]...    Rank 0 reports for all of them.
 * The suite `large` runs only if it is named. */
#include "ranks/suites.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

typedef struct entry {
  const char *name;
  void (*body)(void);
} entry;

#define ENTRY(suite, name) {#suite "/" #name, name},
static const entry entries[] = {RANKS_TESTS(ENTRY)};
enum { ENTRIES = sizeof entries / sizeof *entries };

const int64_t *tokens_for(spread how) {
  static int64_t tokens[SPREADS][MAX_RANKS];
  for (int rank = 0; rank < MAX_RANKS; rank++) {
    tokens[EVEN][rank] = 8;
    tokens[UNEVEN][rank] = 3 + ((rank + 1) * 7 % 11);
    tokens[SOME_EMPTY][rank] = rank % 3 == 0 ? 0 : 13 - (rank % 3);
  }
  return tokens[how];
}

static bool fails_anywhere(const entry *test) {
  test->body();
  return most_of_all(fail_on_complaints(NULL) != 0) != 0;
}

static void run_entry(void **state) {
  if (fails_anywhere(*state)) fail();
}

static bool is_chosen(const char *name, int argc, char **argv) {
  for (int i = 1; i < argc; i++) {
    if (strncmp(name, argv[i], strlen(argv[i])) == 0) return true;
  }
  return argc == 1 && strncmp(name, "large/", strlen("large/")) != 0;
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
  const time_t start = time(NULL);
  join_world();
  const double joining = difftime(time(NULL), start);
  if (argc == 2 && strcmp(argv[1], "--die") == 0) a_rank_dies();

  struct CMUnitTest tests[ENTRIES];
  size_t count = 0;
  for (const entry *test = entries; test < entries + ENTRIES; test++) {
    if (!is_chosen(test->name, argc, argv)) continue;
    tests[count++] = (struct CMUnitTest){test->name, run_entry, NULL, NULL, (void *)test};
    if (everyone.rank > 0) (void)fails_anywhere(test);
  }
  const int failed =
      everyone.rank == 0 ? _cmocka_run_group_tests("ranks", tests, count, NULL, NULL) : 0;
  if (everyone.rank == 0 && everyone.slow) {
    printf(
        "note: the sweeps ran a sample, as they do on a shared GPU: %lld collectives, after %.0f s "
        "to connect\n",
        (long long)everyone.collectives, joining);
  }
  leave_world();
  return failed != 0;
}
