// The build runs this, and so fails on any instruction that the simulator does not know.
#include <cstdio>
#include <set>

#include "gpu_sim/ptx/program.h"

int main() {
  using namespace genai_ops::sim::ptx;
  std::set<std::string> problems;
  for (const Source& source : sources()) {
    try {
      decode(source);
    } catch (const Failure& failure) {
      problems.insert(std::string(source.unit) + ": error: " + failure.what());
    }
  }
  for (const std::string& problem : problems) std::fprintf(stderr, "%s\n", problem.c_str());
  if (problems.empty()) return 0;
  std::fputs("Add the models to gpu_sim/ptx/, or set GENAI_OPS_SIMULATOR=OFF.\n", stderr);
  return 1;
}
