// Recognising a launcher, which costs a few getenv calls and loads nothing.
#include "runtime/launcher.h"

#include <limits.h>
#include <stdlib.h>

// Slurm comes last, since an mpirun inside one of its jobs leaves both sets of variables.
static const struct {
  const char *size, *local_rank;
  const char *open_mpi;  // is set where Open MPI is the likelier library
} LAUNCHERS[] = {
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_SIZE", "MPI_LOCALRANKID", "PMIX_RANK"},
    {"SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "PMIX_RANK"},
};

// -1 unless the variable holds a count.
static int read_count(const char *name) {
  const char *text = getenv(name);
  if (!text || !*text) return -1;
  char *end;
  long value = strtol(text, &end, 10);
  return *end || value < 0 || value > INT_MAX ? -1 : (int)value;
}

launcher find_launcher(void) {
  for (size_t i = 0; i < sizeof LAUNCHERS / sizeof *LAUNCHERS; i++) {
    launcher found = {read_count(LAUNCHERS[i].size), read_count(LAUNCHERS[i].local_rank),
                      getenv(LAUNCHERS[i].open_mpi) != NULL};
    if (found.size > 0 && found.local_rank >= 0) return found;
  }
  return (launcher){.size = 1};
}
