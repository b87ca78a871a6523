// A library for LD_PRELOAD. It makes the lookup of any name under .test take 1.5 s and return 127.0.0.1.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <string.h>
#include <unistd.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    if (name != NULL && strstr(name, ".test") != NULL) {
        usleep(1500000);
        name = "127.0.0.1";
    }
    return real(name, service, hints, found);
}
