// What mpirun or srun has told this process through its environment.
#ifndef GK_RUNTIME_LAUNCHER_H
#define GK_RUNTIME_LAUNCHER_H

#include <stdbool.h>

typedef struct {
  int size, local_rank;  // 1 and 0 with no launcher
  bool prefers_open_mpi;
} launcher;

launcher find_launcher(void);

#endif
