// usage: usage COMMAND...
// Prints the command's seconds and peak resident KiB. A child of Python would start at Python's peak.
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(int count, char **words) {
    double started = now();
    if (count < 2) return 2;
    if (!fork()) {
        if (freopen("/dev/null", "w", stdout)) execvp(words[1], words + 1);
        _exit(127);
    }
    int status;
    struct rusage usage;
    wait3(&status, 0, &usage);
    printf("%f %ld\n", now() - started, usage.ru_maxrss);
    // 1 is a finding, and no failure.
    return !WIFEXITED(status) || WEXITSTATUS(status) > 1;
}
