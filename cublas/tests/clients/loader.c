// Loads each plugin that its arguments name with RTLD_LOCAL, and runs it.
#include <dlfcn.h>
#include <stdio.h>

int main(int argument_count, char** arguments) {
  for (int index = 1; index < argument_count; index++) {
    void* plugin = dlopen(arguments[index], RTLD_NOW | RTLD_LOCAL);
    if (!plugin) return fprintf(stderr, "%s\n", dlerror());
    if (((int (*)(void))dlsym(plugin, "run_client"))()) return 1;
  }
  return 0;
}
