// Finds the kernels in the text that the build has embedded.
#include <charconv>

#include "gpu_sim/ptx/program.h"

// Each unit's name and then its modules, with a zero byte after both. An empty name ends them.
extern "C" const char embedded_ptx[];

namespace genai_ops::sim::ptx {
namespace {

constexpr size_t kNone = std::string_view::npos;

void add_module(std::vector<Source>& found, std::string_view unit, std::string_view module) {
  Source source{unit, "", 0, false, module, ""};
  const char* const end = module.end();
  source.is_specific =
      *std::from_chars(module.begin() + module.find("sm_") + 3, end, source.capability).ptr == 'a';
  constexpr std::string_view kEntry = ".entry ";
  for (size_t start = module.find(kEntry); start != kNone;) {
    const size_t name = start + kEntry.size(), next = module.find(kEntry, name);
    source.globals = source.globals.substr(0, start);
    source.name = module.substr(name, module.find('(', name) - name);
    source.text = module.substr(start, next - start);
    found.push_back(source);
    start = next;
  }
}

}  // namespace

const std::vector<Source>& sources() {
  static const std::vector<Source> all = [] {
    std::vector<Source> found;
    for (const char* next = embedded_ptx; *next;) {
      const std::string_view unit = next, text = unit.end() + 1;
      for (size_t start = text.find("\n.target "), end; start != kNone; start = end) {
        end = text.find("\n.target ", start + 1);
        add_module(found, unit, text.substr(start, end - start));
      }
      next = text.end() + 1;
    }
    return found;
  }();
  return all;
}

}  // namespace genai_ops::sim::ptx
