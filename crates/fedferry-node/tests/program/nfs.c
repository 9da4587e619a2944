/* Gives flock the rules that it has on NFS: an exclusive lock needs a file that is open for writing, and a shared one
   a file that is open for reading. A call that NFS would refuse ends the process. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

int flock(int file, int operation) {
    int mode = fcntl(file, F_GETFL) & O_ACCMODE;
    if ((operation & LOCK_EX && mode == O_RDONLY) || (operation & LOCK_SH && mode == O_WRONLY)) abort();
    return syscall(SYS_flock, file, operation);
}
