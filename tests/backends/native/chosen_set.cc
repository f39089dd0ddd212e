// Loads the CPU's library, and prints the instruction set that it takes. See test_arm.py.
#include <dlfcn.h>

#include <cstdio>

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  const auto name = reinterpret_cast<const char* (*)()>(dlsym(library, "jaxcast_instruction_set"));
  fputs(name(), stdout);
}
