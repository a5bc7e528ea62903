/* MPI as a communicator, for the cpu target. */
#ifndef TILEMLP_MPI_H
#define TILEMLP_MPI_H

#include "tilemlp_ranks.h"

#include <mpi.h>

#ifdef __cplusplus
extern "C" {
#endif

/* `comm` stays the caller's. MPI cannot take back a collective, so after a timeout end the job
 * with MPI_Abort. */
tilemlp_status tilemlp_mpi_communicator(MPI_Comm comm, tilemlp_communicator *communicator);

#ifdef __cplusplus
}
#endif
#endif
