// What the test programs share. Each is run as `program SCENARIO RANK RANKS`, in a folder that its
// ranks have to themselves.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) check(condition, #condition, __LINE__)
// That each of the first `count` elements is `expected`, an expression of `i`.
#define CHECK_EACH(array, count, expected) \
  for (int i = 0; i < (int)(count); ++i) CHECK((array)[i] == (expected))
#define FILL(array, count, value) \
  for (int i = 0; i < (int)(count); ++i) (array)[i] = (value)

static int rank, ranks;

static const char* last_error(void);

static inline void check(int holds, const char* condition, int line) {
  if (holds) return;
  fprintf(stderr, "rank %d, line %d: not %s. Last error: %s\n", rank, line, condition,
          last_error());
  exit(1);
}

// Gives all ranks the `bytes` of rank `from`, through a file that appears whole.
static inline void share(int from, void* bytes, size_t size) {
  static int shared;
  char name[32], draft[32];
  snprintf(name, sizeof name, "shared-%d", shared);
  snprintf(draft, sizeof draft, "draft-%d", shared++);
  FILE* file;
  if (rank == from) {
    CHECK((file = fopen(draft, "w")) && fwrite(bytes, size, 1, file) == 1 && !fclose(file));
    CHECK(!rename(draft, name));
  } else {
    while (!(file = fopen(name, "r"))) usleep(2000);
    CHECK(fread(bytes, size, 1, file) == 1 && !fclose(file));
  }
}

// A barrier that owes nothing to the library.
static inline void meet(void) {
  char nothing = 0;
  for (int from = 0; from < ranks; ++from) share(from, &nothing, 1);
}

typedef struct {
  int code;  // the library's
  enum { kSigned, kUnsigned, kIeee, kBrain } kind;
  size_t size;
} Type;

// Stores a whole number that every type holds exactly, or wraps.
static inline void store(Type type, void* array, int at, int64_t value) {
  const float single = (float)value;
  const double wide = (double)value;
  uint64_t bits = (uint64_t)value;
  if (type.kind == kIeee && type.size == 8) {
    memcpy(&bits, &wide, 8);
  } else if (type.kind == kIeee || type.kind == kBrain) {
    uint32_t word;
    memcpy(&word, &single, 4);
    const uint32_t half = (word >> 16 & 0x8000) | (((word & 0x7fffffff) >> 13) - (112 << 10));
    bits = type.size == 4 || !value ? word : type.kind == kBrain ? word >> 16 : half;
  }
  memcpy((char*)array + at * type.size, &bits, type.size);
}

// An average shows both a type's format and whether it has a sign.
static inline void store_terms(Type type, void* terms, void* average, int count) {
  for (int i = 0; i < count; ++i) {
    const int64_t unit = 2 * (i % 7 - 3), sum = unit * ranks * (ranks + 1) / 2;
    const uint64_t wrapped = (uint64_t)sum & ~(uint64_t)0 >> (64 - 8 * type.size);
    store(type, terms, i, unit * (rank + 1));
    store(type, average, i, type.kind == kUnsigned ? (int64_t)(wrapped / ranks) : sum / ranks);
  }
}

typedef struct {
  const char* name;
  void (*run)(void);
} Scenario;

static inline int run_scenario(int argc, char** argv, const Scenario* scenarios, size_t count) {
  CHECK(argc == 4);
  rank = atoi(argv[2]), ranks = atoi(argv[3]);
  // For a rank that waits in `share` for one that has failed.
  alarm(600);
  while (count && strcmp(scenarios->name, argv[1])) ++scenarios, --count;
  CHECK(count > 0);
  scenarios->run();
  return 0;
}
