// An Objective-C runtime for what clang emits with -fobjc-runtime=objfw and ARC. It has no weak
// references, categories or Objective-C exceptions.
#include "objc_runtime.h"

#include <Block.h>
#include <unwind.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <new>
#include <string>
#include <vector>

#include "metal_sim.h"
#include "rules.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler chooses these names.
extern "C" void *_NSConcreteStackBlock[], *_NSConcreteMallocBlock[], *_NSConcreteGlobalBlock[];

namespace {

using metal_sim::require;

// The layouts below are the compiler's. A list's entries follow it in memory.
struct Selector {
  const char* name;
  const char* types;
};
struct Method {
  const char* name;
  const char* types;
  void* code;
};
struct MethodList {
  MethodList* next;
  int count;
};
struct Variable {
  const char* name;
  const char* type;
  int offset;
};
struct alignas(Variable) VariableList {
  int count;
};
struct Type {
  Type* meta;
  Type* parent;  // its name, until the class is linked
  const char* name;
  long version;
  long flags;
  long size;  // minus the size of its own variables, until then
  VariableList* variables;
  MethodList* methods;
  void* unused[6];
  int** variable_offsets;
};
struct Symbols {
  long selector_count;
  Selector* selectors;
  std::uint16_t class_count;
  std::uint16_t category_count;
};
struct Module {
  long version;
  long size;
  const char* name;
  Symbols* symbols;
};
struct Object {
  Type* type;
};
struct Super {
  Object* receiver;
  Type* type;
};
struct alignas(16) Prefix {
  std::atomic<long> references;
};

constexpr long kMetaclassFlag = 2;

std::atomic<long> live_objects = 0;

// Trivially destructible, so that it still works while a thread's other objects are destroyed.
struct Pools {
  std::vector<Object*>* pending;
  int depth;
};
thread_local Pools pools{};

template <typename Entry, typename List>
Entry* entries_after(List* list) {
  return reinterpret_cast<Entry*>(list + 1);
}

void* own_method(const Type* type, const char* name) {
  for (MethodList* list = type->methods; list != nullptr; list = list->next) {
    const Method* first = entries_after<Method>(list);
    for (const Method* method = first; method < first + list->count; ++method) {
      if (std::strcmp(method->name, name) == 0) return method->code;
    }
  }
  return nullptr;
}

void* inherited_method(const Type* type, const char* name) {
  for (; type != nullptr; type = type->parent) {
    if (void* code = own_method(type, name)) return code;
  }
  return nullptr;
}

void* dispatch(const Type* type, const char* name) {
  struct Entry {
    const Type* type;
    const char* name;
    void* code;
  };
  thread_local std::array<Entry, 509> cache{};
  const auto key = reinterpret_cast<std::uintptr_t>(type) + reinterpret_cast<std::uintptr_t>(name);
  Entry& entry = cache[key % cache.size()];
  if (entry.type != type || entry.name != name) entry = {type, name, inherited_method(type, name)};
  if (entry.code != nullptr) return entry.code;
  metal_sim::violation("not simulated: ", (std::string(type->name) + " " + name).c_str());
}

void send(void* code, Object* object) {
  if (code != nullptr) reinterpret_cast<void (*)(Object*, Selector*)>(code)(object, nullptr);
}

void construct(Object* object, const Type* type) {
  if (type->parent != nullptr) construct(object, type->parent);
  send(own_method(type, ".cxx_construct"), object);
}

bool is_block(const Object* object) {
  auto* const* type = reinterpret_cast<void* const*>(object->type);
  return type == _NSConcreteStackBlock || type == _NSConcreteMallocBlock ||
         type == _NSConcreteGlobalBlock;
}

// Told by a flag, as Debian's runtime leaves a copy the class of its original.
bool is_heap_block(const Object* object) {
  constexpr int kNeedsFree = 1 << 24;
  return is_block(object) && (*reinterpret_cast<const int*>(object + 1) & kNeedsFree) != 0;
}

bool is_counted(const Object* object) {
  return !is_block(object) && (object->type->flags & kMetaclassFlag) == 0;
}

Prefix* prefix_of(void* object) { return static_cast<Prefix*>(object) - 1; }

void link(Type* type, Type* parent) {
  type->parent = parent;
  type->meta->parent = parent != nullptr ? parent->meta : type;
  const long inherited = parent != nullptr ? (parent->size + 7) / 8 * 8 : 0;
  type->size = inherited - type->size;
  for (int i = 0; type->variables != nullptr && i < type->variables->count; ++i) {
    *type->variable_offsets[i] =
        entries_after<Variable>(type->variables)[i].offset + static_cast<int>(inherited);
  }
}

long answer_for_nil() { return 0; }

}  // namespace

extern "C" {

// Modules arrive in any order, so a class waits until its parent has come.
void __objc_exec_class(Module* module) {
  static auto* const linked = new std::vector<Type*>;
  static auto* const waiting = new std::vector<Type*>;
  Type** defined = entries_after<Type*>(module->symbols);
  waiting->insert(waiting->end(), defined, defined + module->symbols->class_count);
  const auto try_link = [&](Type* type) {
    const char* wanted = reinterpret_cast<const char*>(type->parent);
    const auto parent = std::ranges::find_if(*linked, [&](const Type* other) {
      return wanted != nullptr && std::strcmp(other->name, wanted) == 0;
    });
    if (wanted != nullptr && parent == linked->end()) return false;
    link(type, wanted != nullptr ? *parent : nullptr);
    linked->push_back(type);
    return true;
  };
  while (std::erase_if(*waiting, try_link) > 0) {
  }
}

void* objc_msg_lookup(Object* object, Selector* selector) {
  if (object == nullptr) return reinterpret_cast<void*>(answer_for_nil);
  return dispatch(object->type, selector->name);
}
void* objc_msg_lookup_super(Super* super, Selector* selector) {
  return dispatch(super->type, selector->name);
}

Object* objc_retain(Object* object) {
  if (object == nullptr) return nullptr;
  if (is_heap_block(object)) return static_cast<Object*>(_Block_copy(object));
  if (is_counted(object)) ++prefix_of(object)->references;
  return object;
}

void objc_release(Object* object) {
  if (object == nullptr) return;
  if (is_heap_block(object)) return _Block_release(object);
  if (!is_counted(object) || --prefix_of(object)->references > 0) return;
  prefix_of(object)->references = 1L << 32;  // dealloc may retain and release self
  send(dispatch(object->type, "dealloc"), object);
}

Object* objc_autorelease(Object* object) {
  if (object == nullptr) return nullptr;
  require(pools.depth > 0, "an object was autoreleased with no pool in place, and would leak");
  pools.pending->push_back(object);
  return object;
}

// A null entry marks where each pool begins.
void* objc_autoreleasePoolPush() {
  if (pools.depth++ == 0) pools.pending = new std::vector<Object*>;
  pools.pending->push_back(nullptr);
  return &pools;
}

void objc_autoreleasePoolPop(void* /*token*/) {
  for (;;) {
    Object* object = pools.pending->back();
    pools.pending->pop_back();
    if (object == nullptr) break;
    objc_release(object);
  }
  if (--pools.depth == 0) delete pools.pending;
}

Object* objc_retainBlock(Object* block) { return static_cast<Object*>(_Block_copy(block)); }
Object* objc_retainAutorelease(Object* object) { return objc_autorelease(objc_retain(object)); }
Object* objc_autoreleaseReturnValue(Object* object) { return objc_autorelease(object); }
Object* objc_retainAutoreleaseReturnValue(Object* object) { return objc_retainAutorelease(object); }
Object* objc_retainAutoreleasedReturnValue(Object* object) { return objc_retain(object); }
void objc_storeStrong(Object** slot, Object* object) {
  Object* old = *slot;
  *slot = objc_retain(object);
  objc_release(old);
}
void objc_enumerationMutation(Object* /*collection*/) {
  metal_sim::violation("a collection changed while it was enumerated");
}

void* sim_objc_allocate(void* type) {
  auto* described = static_cast<Type*>(type);
  auto* prefix = new (std::calloc(1, sizeof(Prefix) + described->size)) Prefix{1};
  auto* object = new (prefix + 1) Object{described};
  construct(object, described);
  ++live_objects;
  return object;
}

void sim_objc_dispose(void* object) {
  auto* dying = static_cast<Object*>(object);
  for (const Type* type = dying->type; type != nullptr; type = type->parent) {
    send(own_method(type, ".cxx_destruct"), dying);
  }
  std::free(prefix_of(object));
  --live_objects;
}

bool sim_objc_responds(void* object, const void* selector) {
  return inherited_method(static_cast<Object*>(object)->type,
                          static_cast<const Selector*>(selector)->name) != nullptr;
}

long metal_sim_live_objects() { return live_objects; }

// Only C++ exceptions pass through Objective-C++ frames here.
_Unwind_Reason_Code __gxx_personality_v0(int, _Unwind_Action, _Unwind_Exception_Class,
                                         _Unwind_Exception*, _Unwind_Context*);
_Unwind_Reason_Code __gnu_objc_personality_v0(int version, _Unwind_Action action,
                                              _Unwind_Exception_Class kind,
                                              _Unwind_Exception* exception,
                                              _Unwind_Context* context) {
  return __gxx_personality_v0(version, action, kind, exception, context);
}

// The shaders are compiled with alignment checks that call this.
void __ubsan_handle_type_mismatch_minimal_abort() {
  metal_sim::violation("a kernel made a misaligned access, which a GPU would silently move");
}
}
// NOLINTEND(bugprone-reserved-identifier)
