// What the fuzz targets share. A target turns its input into files in the working folder, and has
// one of them tried. Any fault aborts.
#ifndef GK_FUZZ_H
#define GK_FUZZ_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gk.h"
#include "gk/bindings.h"

// Each target defines it; libFuzzer or replay.c calls it.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define CHECK(condition) \
  ((condition) ? (void)0 \
               : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

// ---- folder.c: a folder under TMPDIR, which is gone when the program ends ----

// Valid until the next call.
const char *in_folder(const char *name);

void empty_folder(void);
void append(const char *name, const void *bytes, size_t size);

// ---- trial.c ----

gk_context *trial_context(void);

// Counts a failure as a refusal, and checks its message.
bool succeeds(gk_status status);

// Reads all that the file holds, saves that over it, reads it again, and empties the folder.
void try_file(const char *name);

// Over all trials: how many values have loaded, and how many refusals there have been.
extern size_t loaded_values, refusals;

#endif
