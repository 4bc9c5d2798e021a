// Reads the PTX of one kernel: its declarations, its labels and its instructions.
#include <charconv>
#include <unordered_map>

#include "gpu_sim/ptx/form.h"

namespace genai_ops::sim::ptx {
namespace {

using Text = std::string_view;

// A GPU keeps the start of a block's shared memory for itself.
constexpr uint32_t kReservedSharedBytes = 1024;

uint32_t aligned(uint32_t offset, uint32_t alignment) {
  return (offset + alignment - 1) & -alignment;
}

class Tokens {
 public:
  explicit Tokens(Text text) : rest_(text) { next(); }

  Text peek() const { return current_; }
  bool take(Text token) { return current_ == token && (next(), true); }

  // A word, or one character. It is empty at the end.
  Text next() {
    for (;;) {
      rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
      if (!rest_.starts_with("//")) break;
      rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    }
    size_t size = 0;
    while (size < rest_.size()) {
      const char c = rest_[size];
      if (c == ':' && rest_.substr(size, 2) == "::") {
        size += 2;
      } else if (std::isalnum(c) || c == '_' || c == '.' || c == '%' || c == '$') {
        ++size;
      } else {
        break;
      }
    }
    const Text token = current_;
    current_ = rest_.substr(0, std::max<size_t>(size, 1));
    rest_.remove_prefix(current_.size());
    return token;
  }

  uint64_t number() {
    const bool is_negative = take("-");
    Text digits = next();
    const bool is_hex = digits.starts_with("0x") || digits.starts_with("0f");
    digits.remove_prefix(is_hex ? 2 : 0), digits.remove_suffix(digits.ends_with('U'));
    uint64_t value;
    const auto [end, error] =
        std::from_chars(digits.begin(), digits.end(), value, is_hex ? 16 : 10);
    if (error != std::errc{} || end != digits.end()) {
      throw Failure("the number " + std::string(digits) + " has no model");
    }
    return is_negative ? -value : value;
  }

 private:
  Text rest_, current_;
};

// What follows a state space's name: [.align 8] .b8 name[size]
struct Variable {
  explicit Variable(Tokens& tokens) {
    while (tokens.peek().starts_with('.')) {
      const Text word = tokens.next();
      if (word == ".align") {
        alignment = tokens.number();
      } else if (word.size() > 2 && std::isdigit(word[2])) {
        bytes = std::atoi(word.data() + 2) / 8;
      }
    }
    alignment = std::max(alignment, bytes), name = tokens.next();
    if (tokens.take("[")) bytes *= tokens.peek() == "]" ? 0 : tokens.number(), tokens.take("]");
  }

  Text name;
  uint32_t bytes = 0, alignment = 1;
};

class Decoder {
 public:
  explicit Decoder(const Source& source) : tokens_(source.text) {
    scopes_.emplace_back();
    for (Tokens globals(source.globals); !globals.peek().empty();) {
      if (globals.next() != ".shared") continue;
      const Variable variable(globals);
      if (source.text.find(variable.name) != Text::npos) add_shared(variable);
    }
    read_header();
    do read_statement();
    while (scopes_.size() > 1);
    if (!branches_.empty()) throw Failure("a branch has no label");
    program_.static_shared_bytes = shared_end_ - kReservedSharedBytes;
    program_.dynamic_shared_start = aligned(shared_end_, dynamic_alignment_);
    for (uint32_t index : dynamic_)
      program_.constants.push_back({index, program_.dynamic_shared_start});
  }

  Program program() && { return std::move(program_); }

 private:
  struct Scope {
    std::unordered_map<Text, uint32_t> names, labels;
    std::unordered_map<Text, std::pair<uint32_t, uint32_t>> runs;  // As in %r<9>: first and count.
    size_t first_branch = 0;
  };

  uint32_t constant(uint64_t value) {
    const auto [found, is_new] = constants_.try_emplace(value, program_.registers);
    if (is_new) program_.constants.push_back({program_.registers++, value});
    return found->second;
  }

  void add_shared(const Variable& variable) {
    if (variable.bytes == 0) {
      dynamic_.push_back(scopes_.back().names[variable.name] = program_.registers++);
      dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
      return;
    }
    shared_end_ = aligned(shared_end_, variable.alignment);
    scopes_.back().names[variable.name] = constant(shared_end_);
    shared_end_ += variable.bytes;
  }

  void read_header() {
    while (tokens_.peek() != "{") {
      const Text word = tokens_.next();
      if (word == ".maxntid") program_.most_threads = tokens_.number();
      if (word != ".param") continue;
      const Variable variable(tokens_);
      const uint32_t offset = aligned(program_.parameter_bytes, variable.alignment);
      program_.parameters.push_back({offset, variable.bytes});
      program_.parameter_bytes = offset + variable.bytes;
      scopes_.back().names[variable.name] = constant(offset);
    }
  }

  void read_registers() {
    tokens_.next();  // Every register holds 64 bits here.
    do {
      const Text name = tokens_.next();
      if (tokens_.take("<")) {
        const uint32_t count = tokens_.number();
        scopes_.back().runs[name] = {program_.registers, count};
        program_.registers += count, tokens_.take(">");
      } else {
        scopes_.back().names[name] = program_.registers++;
      }
    } while (tokens_.take(","));
  }

  // Inline assembly has labels of its own, under the same names each time.
  void end_scope() {
    const Scope& scope = scopes_.back();
    const auto resolve = [&](const std::pair<size_t, Text>& branch) {
      const auto label = scope.labels.find(branch.second);
      return label != scope.labels.end() &&
             (program_.code[branch.first].target = label->second, true);
    };
    branches_.erase(
        std::remove_if(branches_.begin() + scope.first_branch, branches_.end(), resolve),
        branches_.end());
    scopes_.pop_back();
  }

  void read_statement() {
    const Text word = tokens_.next();
    if (word == "{") {
      scopes_.emplace_back().first_branch = branches_.size();
    } else if (word == "}") {
      end_scope();
    } else if (word == ".reg") {
      read_registers();
    } else if (word == ".shared") {
      add_shared(Variable(tokens_));
    } else if (word == ".pragma") {
      while (tokens_.next() != ";") continue;
    } else if (word.empty() || word.starts_with('.')) {
      throw Failure("the declaration '" + std::string(word) + "' has no model");
    } else if (tokens_.take(":")) {
      scopes_.back().labels[word] = program_.code.size();
    } else if (word != ";") {
      read_instruction(word);
    }
  }

  uint32_t index_of(Text name) {
    const Text stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto run = scope->runs.find(stem); run != scope->runs.end() && stem != name) {
        const uint32_t number = std::atoi(name.data() + stem.size());
        if (number < run->second.second) return run->second.first + number;
      }
      if (const auto found = scope->names.find(name); found != scope->names.end()) {
        return found->second;
      }
    }
    if (const auto of_lane = special_register(name)) {
      program_.specials.push_back({program_.registers, of_lane});
    } else if (name != "_") {
      throw Failure(std::string(name) + " has no model");
    }
    return scopes_.front().names[name] = program_.registers++;
  }

  void read_operands(Instruction& instruction) {
    while (tokens_.peek() != ";") {
      const char first = tokens_.peek().at(0);
      if (Text("{}[],|").find(first) != Text::npos) {
        tokens_.next();
      } else if (tokens_.take("+")) {
        instruction.operands.back().offset = tokens_.number();
      } else {
        const bool is_number = first == '-' || std::isdigit(first);
        instruction.operands.push_back(
            {is_number ? constant(tokens_.number()) : index_of(tokens_.next()), 0});
      }
    }
  }

  static Model model_of(Text name, Instruction& instruction) {
    static const Decoders decoders = [] {
      Decoders all;
      for (const auto some : {arithmetic_decoders, conversion_decoders, memory_decoders,
                              barrier_decoders, copy_decoders, product_decoders}) {
        all.merge(some());
      }
      return all;
    }();
    Form whole(name);
    for (auto [each, end] = decoders.equal_range(whole.take_first()); each != end; ++each) {
      Form form = whole;
      Instruction tried = instruction;
      const Model model = each->second(form, tried);
      if (model && form.empty()) return instruction = std::move(tried), model;
    }
    throw Failure("the instruction " + std::string(name) + " has no model");
  }

  void read_instruction(Text name) {
    Instruction instruction;
    const char* const start = name.data();
    if (name == "@") {
      instruction.is_guard_negated = tokens_.take("!");
      instruction.guard = index_of(tokens_.next()), name = tokens_.next();
    }
    if (name == "bra" || name == "bra.uni") {
      instruction.flow = Flow::branch;
      branches_.emplace_back(program_.code.size(), tokens_.next());
    } else if (name == "ret" || name == "exit") {
      instruction.flow = Flow::exit;
    } else {
      read_operands(instruction);
    }
    instruction.text = {start, tokens_.next().data()};
    if (instruction.flow == Flow::next) instruction.model = model_of(name, instruction);
    program_.code.push_back(std::move(instruction));
  }

  Tokens tokens_;
  Program program_;
  std::vector<Scope> scopes_;
  std::vector<std::pair<size_t, Text>> branches_;  // Those whose labels are yet to be found.
  std::unordered_map<uint64_t, uint32_t> constants_;
  std::vector<uint32_t> dynamic_;
  uint32_t shared_end_ = kReservedSharedBytes, dynamic_alignment_ = 16;
};

}  // namespace

Program decode(const Source& source) { return Decoder(source).program(); }

}  // namespace genai_ops::sim::ptx
