#include "io/formats/torch/rebuild.h"

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <utility>

#include "core/dtypes.h"
#include "io/formats/torch/legacy.h"
#include "io/formats/torch/literals.h"
#include "io/formats/torch/numpy.h"

namespace tensorsmith::detail {
namespace {

constexpr std::size_t kHighestRank = 255;
constexpr std::size_t kAny = -1;
constexpr std::string_view kLayouts[] = {"strided",    "sparse_coo", "sparse_csr", "sparse_csc",
                                         "sparse_bsr", "sparse_bsc", "jagged"};
constexpr std::string_view kSchemes[] = {"per_tensor_affine", "per_tensor_symmetric",
                                         "per_channel_affine", "per_channel_symmetric",
                                         "per_channel_affine_float_qparams"};

struct Quantization {
  DType dtype;
  DType integers;
  std::int64_t packing;  ///< how many values one integer holds
};
constexpr Quantization kQuantizations[] = {{DType::QInt8, DType::Int8, 1},
                                           {DType::QUInt8, DType::UInt8, 1},
                                           {DType::QInt32, DType::Int32, 1},
                                           {DType::QUInt4x2, DType::UInt8, 2},
                                           {DType::QUInt2x4, DType::UInt8, 4}};

template <typename T>
T* expect(const Node& node, const char* what) {
  T* found = as<T>(node);
  if (found == nullptr) damaged("its pickle has something else where ", what, " must be");
  return found;
}

const Nodes& expect_sequence(const Node& node, std::size_t shortest, const char* what) {
  const Nodes* items = as_sequence(node);
  if (items == nullptr || items->size() < shortest) damaged(what, " of an unknown form");
  return *items;
}

// Of a dict, or of an object such as an OrderedDict.
const Nodes& expect_items(const Node& node) {
  const Nodes* items = items_if(node, Collection::Dict);
  return items != nullptr ? *items : expect<Object>(node, "a dict")->items;
}

Node argument(const Nodes& args, std::size_t position, const Node& otherwise = None()) {
  return position < args.size() ? args[position] : otherwise;
}

bool is_among(std::span<const std::string_view> names, const Node& node) {
  const Global* named = as<Global>(node);
  return named != nullptr && named->module == "torch" && std::ranges::count(names, named->name) > 0;
}

// The items of a list, a tuple or a torch.Size.
const Nodes* items_of_size(const Node& given) {
  const bool is_size =
      class_of(given) == "torch.Size" && as<Object>(given)->args->items.size() == 1;
  return as_sequence(is_size ? as<Object>(given)->args->items[0] : given);
}

Dims sizes_in(const Node& given) {
  const Nodes* items = items_of_size(given);
  const auto is_integer = [](const Node& item) {
    return std::holds_alternative<std::int64_t>(item);
  };
  if (items == nullptr || items->size() > kHighestRank ||
      !std::ranges::all_of(*items, is_integer)) {
    damaged("a tensor's shape or strides are not a short list of numbers");
  }
  Dims sizes;
  sizes.reserve(items->size());
  for (const Node& item : *items) sizes.push_back(std::get<std::int64_t>(item));
  return sizes;
}

// PyTorch negates lazily only what it can negate.
void check_flags(const StoredTensor& tensor) {
  const bool is_signless = !is_numeric(tensor.dtype) || tensor.dtype == DType::Bool ||
                           (tensor.dtype >= DType::UInt16 && tensor.dtype <= DType::UInt64) ||
                           (is_floating_point(tensor.dtype) && itemsize(tensor.dtype) == 1);
  if (tensor.neg && is_signless) damaged("a tensor of ", tensor.dtype, " is marked as negated");
}

StoredTensor* with_flags(StoredTensor* tensor, const Node& requires_grad, const Node& metadata) {
  tensor->requires_grad = tensor->requires_grad || is_true(requires_grad);
  if (!is_true(metadata)) return tensor;
  const Nodes& flags = expect_items(metadata);
  for (std::size_t i = 0; i < flags.size(); i += 2) {
    if (i >= 4 || (!is_text(flags[i], "conj") && !is_text(flags[i], "neg"))) {
      damaged("a tensor has flags other than conj and neg");
    }
    (is_text(flags[i], "conj") ? tensor->conj : tensor->neg) = is_true(flags[i + 1]);
  }
  tensor->conj = tensor->conj && is_complex(tensor->dtype);
  check_flags(*tensor);
  return tensor;
}

// Such as torch.cuda.FloatTensor, as old releases named a tensor's class.
bool is_typed_tensor_class(std::string_view path) {
  if (!path.starts_with("torch.") || !path.ends_with("Tensor")) return false;
  path.remove_suffix(6);
  return !path.ends_with("Untyped") && dtype_of_storage_class(std::string(path) + "Storage");
}

}  // namespace

struct Rebuilder::Function {
  Node (Rebuilder::*run)(const Nodes&);
  std::size_t fewest;
  std::size_t most;
};

const Rebuilder::Function* Rebuilder::function_named(std::string_view path) {
  using R = Rebuilder;
  static const auto& functions = *new std::unordered_map<std::string_view, Function>{
      {"torch._utils._rebuild_tensor", {&R::typed_tensor, 4, 7}},
      {"torch._utils._rebuild_tensor_v2", {&R::typed_tensor, 4, 7}},
      {"torch._utils._rebuild_tensor_v3", {&R::untyped_tensor, 7, 8}},
      {"torch._utils._rebuild_meta_tensor_no_storage", {&R::meta_tensor, 4, 4}},
      {"torch._utils._rebuild_parameter", {&R::parameter, 3, 4}},
      {"torch._utils._rebuild_parameter_with_state", {&R::parameter, 3, 4}},
      {"torch.nn.parameter.Parameter", {&R::old_parameter, 0, 2}},
      {"torch.Tensor", {&R::empty_tensor, 0, 0}},
      {"torch.autograd.variable.Variable", {&R::empty_tensor, 0, 0}},
      {"torch._tensor._rebuild_from_type", {&R::with_type, 4, 4}},
      {"torch._tensor._rebuild_from_type_v2", {&R::with_type, 4, 4}},
      {"torch.tensor._rebuild_from_type", {&R::with_type, 4, 4}},
      {"torch.tensor._rebuild_from_type_v2", {&R::with_type, 4, 4}},
      {"torch._utils._rebuild_device_tensor_from_cpu_tensor", {&R::from_other_device, 4, 4}},
      {"torch._utils._rebuild_device_tensor_from_numpy", {&R::from_other_device, 4, 4}},
      {"torch._utils._rebuild_xla_tensor", {&R::from_other_device, 4, 4}},
      {"torch.serialization._get_layout", {&R::layout, 1, 1}},
      {"torch._utils._rebuild_sparse_tensor", {&R::sparse, 2, 2}},
      {"torch._utils._rebuild_sparse_csr_tensor", {&R::sparse, 2, 2}},
      {"torch._utils._rebuild_qtensor", {&R::quantized, 7, 7}},
      {"torch._utils._rebuild_nested_tensor", {&R::nested, 4, 4}},
      {"torch.nested._internal.nested_tensor._rebuild_njt", {&R::jagged, 1, 1}},
      {"torch.jit._pickle.build_intlist", {&R::first, 1, kAny}},
      {"torch.jit._pickle.build_tensorlist", {&R::first, 1, kAny}},
      {"torch.jit._pickle.build_doublelist", {&R::first, 1, kAny}},
      {"torch.jit._pickle.build_boollist", {&R::first, 1, kAny}},
      {"torch.jit._pickle.restore_type_tag", {&R::first, 1, kAny}},
      {"torch.storage._load_from_bytes", {&R::embedded, 1, 1}},
      {"_codecs.encode", {&R::encoded, 2, 2}},
      {"copyreg._reconstructor", {&R::reconstructed, 3, 3}},
      {"copyreg.__newobj__", {&R::new_object, 1, kAny}},
      {"copyreg.__newobj_ex__", {&R::new_object_with_keywords, 3, 3}},
  };
  const auto found = functions.find(is_typed_tensor_class(path) ? "torch.Tensor" : path);
  return found != functions.end() ? &found->second : nullptr;
}

Node Rebuilder::call(const Node& callee, Collection* args, bool is_new) {
  if (const Function* function = function_named(path_of(callee))) {
    return apply(*function, callee, args);
  }
  Object* made = graph_.add(Object{callee, args, is_new});
  if (StoredTensor* array = array_as_tensor(*made, catalog_)) made->contents = array;
  return made;
}

Node Rebuilder::apply(const Function& function, const Node& callee, Collection* args) {
  const std::size_t count = args->items.size();
  if (count < function.fewest || count > function.most) {
    damaged("its pickle calls ", path_of(callee), " with ", count, " arguments");
  }
  const Node made = (this->*function.run)(args->items);
  if (!kept_as_object_) return made;
  return graph_.add(
      Object{.callee = callee, .args = args, .contents = *std::exchange(kept_as_object_, {})});
}

void Rebuilder::set_state(const Node& target, const Node& state) {
  if (Object* object = as<Object>(target)) {
    object->state = state;
    if (numpy_maker(class_of(target)) != NumpyMaker::Reconstruct) return;
    StoredTensor* array = array_as_tensor(*object, catalog_);
    object->contents = array != nullptr ? Node(array) : None();
    return;
  }
  StoredTensor* tensor = as<StoredTensor>(target);
  if (tensor == nullptr) damaged("its pickle sets the state of something that has none");
  // The forms that old releases wrote.
  const Nodes* parts = items_if(state, Collection::Tuple);
  if (parts == nullptr || parts->size() < 3 || parts->size() > 5) {
    damaged("a tensor has a state of an unknown form");
  }
  const Nodes& given = *parts;
  if (given.size() != 5 && given.size() != 4) {
    tensor->requires_grad = is_true(given[0]);
    return;
  }
  StoredTensor data = given.size() == 5 ? *expect<StoredTensor>(given[0], "a tensor")
                                        : *view_of(given[0], {}, given[1], given[2], given[3]);
  data.is_parameter = data.is_parameter || tensor->is_parameter;
  data.requires_grad = given.size() == 5 ? is_true(given[3]) : tensor->requires_grad;
  *tensor = std::move(data);
}

StoredTensor* Rebuilder::view_of(const Node& storage, std::optional<DType> dtype,
                                 const Node& offset, const Node& shape, const Node& strides) {
  const StorageView* view = expect<StorageView>(storage, "a storage");
  Dims sizes = sizes_in(shape);
  catalog_.budget.spend(sizes.size());
  return graph_.tensor(view, dtype.value_or(view->dtype), std::move(sizes), sizes_in(strides),
                       whole_number(offset));
}

// A dtype of a later PyTorch costs only its tensors, whose calls stay Objects.
std::optional<DType> Rebuilder::dtype_in(const Node& node, const Node& data) {
  const Global& named = *expect<Global>(node, "a dtype");
  const std::optional<DType> dtype =
      named.module == "torch" ? dtype_named(named.name) : std::nullopt;
  if (dtype) return dtype;
  kept_as_object_ = data;
  if (catalog_.unknown_dtypes.insert(named.path).second) {
    catalog_.warnings.push_back(text(catalog_.name, " has tensors of the unknown dtype ",
                                     shown(named.path),
                                     "; each loads as an Opaque, and is listed as its storage. "
                                     "Upgrade tensorsmith to read them"));
  }
  return std::nullopt;
}

StoredTensor* Rebuilder::copy_of(const StoredTensor& tensor) {
  catalog_.budget.spend(tensor.shape.size());
  return graph_.add(tensor);
}

Node Rebuilder::size_of(const Dims& shape) {
  catalog_.budget.spend(shape.size());
  Collection* sizes = graph_.tuple({shape.begin(), shape.end()});
  return graph_.add(Object{graph_.global("torch", "Size"), graph_.tuple({sizes})});
}

// A number or a list of them, in float64 or int64. Anything else is returned as it is.
Node Rebuilder::numbers_as_tensor(const Node& given) {
  const Nodes* list = items_of_size(given);
  const std::span<const Node> numbers = list != nullptr ? std::span(*list) : std::span(&given, 1);
  catalog_.budget.spend(numbers.size());
  const auto is_real = [](const Node& number) { return std::holds_alternative<double>(number); };
  const bool has_reals = std::ranges::any_of(numbers, is_real);
  std::string bytes;
  for (const Node& number : numbers) {
    const auto* integer = std::get_if<std::int64_t>(&number);
    if (integer == nullptr && !is_real(number)) return given;
    const double real =
        integer != nullptr ? static_cast<double>(*integer) : std::get<double>(number);
    const std::int64_t bits = has_reals ? std::bit_cast<std::int64_t>(real) : *integer;
    bytes.append(reinterpret_cast<const char*>(&bits), sizeof bits);
  }
  const String& content = *graph_.add(String{String::Binary, std::move(bytes)});
  StoredBytes* stored =
      graph_.storage({&catalog_.keep(content), 0, content.bytes.size(), "numbers"},
                     has_reals ? DType::Float64 : DType::Int64, "cpu");
  stored->is_in_pickle = true;
  StoredTensor* tensor =
      graph_.tensor(stored, list != nullptr ? Dims{std::ssize(numbers)} : Dims{});
  tensor->keeps_dtype = true;
  return tensor;
}

Node Rebuilder::composite(Composite::Kind kind,
                          std::initializer_list<std::pair<std::string_view, Node>> parts,
                          std::initializer_list<std::string_view> meaningful) {
  Composite made{kind, graph_.dict({}), graph_.dict({})};
  for (const auto& [name, part] : parts) {
    const Node key = graph_.text(name);
    const bool is_meaningful = std::ranges::count(meaningful, name) > 0;
    made.parts->items.insert(made.parts->items.end(), {key, part});
    made.listed->items.insert(made.listed->items.end(),
                              {key, is_meaningful ? numbers_as_tensor(part) : part});
  }
  return graph_.add(made);
}

// (storage, offset, shape, strides, requires_grad, hooks, metadata)
Node Rebuilder::typed_tensor(const Nodes& args) {
  return with_flags(view_of(args[0], {}, args[1], args[2], args[3]), argument(args, 4),
                    argument(args, 6));
}

// (storage, offset, shape, strides, requires_grad, hooks, dtype, metadata)
Node Rebuilder::untyped_tensor(const Nodes& args) {
  const std::optional<DType> dtype = dtype_in(args[6], args[0]);
  if (!dtype) return None();
  return with_flags(view_of(args[0], dtype, args[1], args[2], args[3]), args[4], argument(args, 7));
}

// (dtype, shape, strides, requires_grad)
Node Rebuilder::meta_tensor(const Nodes& args) {
  const std::optional<DType> dtype = dtype_in(args[0], None());
  if (!dtype) return None();
  const Dims shape = sizes_in(args[1]);
  catalog_.budget.spend(shape.size());
  return with_flags(graph_.tensor(nullptr, *dtype, shape, sizes_in(args[2]), 0), args[3], None());
}

// A later BUILD supplies its data.
Node Rebuilder::empty_tensor(const Nodes& /*args*/) {
  return graph_.tensor(nullptr, DType::Float32, {0}, {1}, 0);
}

// (data, requires_grad, hooks, state)
Node Rebuilder::parameter(const Nodes& args) {
  const StoredTensor* data = as<StoredTensor>(args[0]);
  if (data == nullptr) {  // a sparse tensor, or one of a wrapper subclass
    kept_as_object_ = args[0];
    return None();
  }
  StoredTensor* tensor = copy_of(*data);
  tensor->is_parameter = true;
  tensor->requires_grad = is_true(args[1]);
  if (!is_none(argument(args, 3))) tensor->state = args[3];
  return tensor;
}

// (data, requires_grad)
Node Rebuilder::old_parameter(const Nodes& args) {
  const Node data = is_none(argument(args, 0)) ? empty_tensor({}) : args[0];
  return parameter({data, argument(args, 1, true), None()});
}

// (function, class, its arguments, state): a tensor with attributes, or of a subclass. One that is
// not plain data stays an Object.
Node Rebuilder::with_type(const Nodes& args) {
  const Function* function = function_named(path_of(args[0]));
  Node made;
  if (function != nullptr && function->run != &Rebuilder::with_type) {
    if (items_if(args[2], Collection::Tuple) == nullptr) {
      damaged("its pickle makes a call whose arguments are not a tuple");
    }
    made = apply(*function, args[0], as<Collection>(args[2]));
    if (function->run == &Rebuilder::jagged) return made;  // Its state is only caches.
  }
  if (as<StoredTensor>(made) == nullptr) {
    kept_as_object_ = made;
    return None();
  }
  StoredTensor* tensor = copy_of(*as<StoredTensor>(made));
  tensor->state = args[3];
  const std::string& kind = expect<Global>(args[1], "a class")->path;
  if (kind == "torch.nn.parameter.Parameter") {
    tensor->is_parameter = true;
  } else if (kind != "torch.Tensor") {
    tensor->subclass = args[1];
  }
  return tensor;
}

// (data, dtype, device, requires_grad), from a device that has no storages.
Node Rebuilder::from_other_device(const Nodes& args) {
  const Object* array = as<Object>(args[0]);
  const Node data = array != nullptr ? array->contents : args[0];
  StoredTensor* tensor =
      with_flags(copy_of(*expect<StoredTensor>(data, "a tensor or an array")), args[3], None());
  const std::optional<DType> dtype = dtype_in(args[1], data);
  if (!dtype) return None();
  if (dtype != tensor->dtype && !(is_numeric(*dtype) && is_numeric(tensor->dtype))) {
    damaged("its pickle casts a tensor of ", tensor->dtype, " to ", *dtype);
  }
  tensor->final_dtype = dtype;
  if (const std::string* device = as_text(args[2]);
      device != nullptr && tensor->stored() != nullptr) {
    catalog_.budget.spend(device->size());
    tensor->stored()->location = *device;
  }
  return tensor;
}

Node Rebuilder::layout(const Nodes& args) {
  for (const std::string_view name : kLayouts) {
    if (is_text(args[0], name) || is_text(args[0], "torch." + std::string(name))) {
      return graph_.global("torch", name);
    }
  }
  damaged("its pickle names an unknown layout");
}

// (layout, (indices..., values, shape, is_coalesced))
Node Rebuilder::sparse(const Nodes& args) {
  if (!is_among(kLayouts, args[0])) damaged("a sparse tensor has an unknown layout");
  const std::size_t count = path_of(args[0]) == "torch.sparse_coo" ? 1 : 2;
  const Nodes& data = expect_sequence(args[1], count + 2, "a sparse tensor has parts");
  for (std::size_t i = 0; i <= count; ++i) expect<StoredTensor>(data[i], "a tensor");
  return composite(Composite::Sparse,
                   {{"indices", graph_.tuple({data.data(), data.data() + count})},
                    {"is_coalesced", argument(data, count + 2)},
                    {"layout", args[0]},
                    {"shape", size_of(sizes_in(data[count + 1]))},
                    {"values", data[count]}},
                   {"shape"});
}

// (storage, offset, shape, strides, (scheme, scale, zero_point, axis), requires_grad, hooks)
Node Rebuilder::quantized(const Nodes& args) {
  const StorageView* view = expect<StorageView>(args[0], "a storage");
  const auto* kind = std::ranges::find(kQuantizations, view->dtype, &Quantization::dtype);
  if (kind == std::end(kQuantizations))
    damaged("a quantized tensor has a storage of ", view->dtype);
  const Dims shape = sizes_in(args[2]);
  StoredTensor* data = nullptr;
  if (kind->packing == 1) {
    data = view_of(args[0], kind->integers, args[1], args[2], args[3]);
  } else {
    const Layout place = checked_layout(shape, sizes_in(args[3]), whole_number(args[1]));
    if (place.offset() != 0 || place.extent() != place.numel() ||
        ceil_div(place.numel(), kind->packing) > view->size) {
      damaged("a packed tensor does not fit ", view->stored->extent.label);
    }
    data = graph_.tensor(view, kind->integers, {static_cast<std::int64_t>(view->size)}, {1}, 0);
  }
  const Nodes& scheme = expect_sequence(args[4], 3, "a quantized tensor has parameters");
  if (!is_among(kSchemes, scheme[0])) damaged("a quantized tensor has an unknown scheme");
  for (const Node& parameter : {scheme[1], scheme[2]}) {
    if (StoredTensor* tensor = as<StoredTensor>(parameter)) tensor->keeps_dtype = true;
  }
  return composite(Composite::Quantized,
                   {{"axis", argument(scheme, 3)},
                    {"data", data},
                    {"dtype", graph_.global("torch", name(view->dtype))},
                    {"qscheme", scheme[0]},
                    {"scale", scheme[1]},
                    {"shape", size_of(shape)},
                    {"zero_point", scheme[2]}},
                   {"axis", "scale", "zero_point", kind->packing > 1 ? "shape" : ""});
}

Node Rebuilder::nested(const Nodes& args) {
  Collection* parts =
      graph_.dict({graph_.text("buffer"), args[0], graph_.text("sizes"), args[1],
                   graph_.text("strides"), args[2], graph_.text("offsets"), args[3]});
  return composite(Composite::Nested,
                   {{"layout", graph_.global("torch", "strided")}, {"parts", parts}});
}

Node Rebuilder::jagged(const Nodes& args) {
  const Nodes& items = expect_items(args[0]);
  catalog_.budget.spend(items.size());
  return composite(Composite::Nested,
                   {{"layout", graph_.global("torch", "jagged")}, {"parts", graph_.dict(items)}});
}

Node Rebuilder::first(const Nodes& args) { return args[0]; }

// A storage that was pickled outside torch.save, as a whole legacy file.
Node Rebuilder::embedded(const Nodes& args) {
  const String& content = *expect<String>(args[0], "a storage's bytes");
  if (is_embedded_) damaged("a pickled storage holds another");
  // Reading it earns budget, which a string that is used again has not paid for.
  const Budget before = catalog_.budget;
  const Node storage = read_embedded_storage(catalog_.keep(content), catalog_);
  catalog_.budget = before;
  catalog_.budget.spend(4 * content.bytes.size());
  return storage;
}

Node Rebuilder::encoded(const Nodes& args) {
  const std::string* content = as_text(args[0]);
  if (content == nullptr || (!is_text(args[1], "latin1") && !is_text(args[1], "latin-1"))) {
    damaged("its pickle encodes something other than bytes");
  }
  catalog_.budget.spend(content->size());
  return graph_.add(String{String::Binary, as_latin1(*content)});
}

// (class, its built-in base, the base's content)
Node Rebuilder::reconstructed(const Nodes& args) {
  const std::string& base = expect<Global>(args[1], "a class")->path;
  const bool is_container = base == "builtins.dict" || base == "builtins.list";
  const bool takes_content = base != "builtins.object" && !is_container;
  Object made{args[0], graph_.tuple(takes_content ? Nodes{args[2]} : Nodes{}), true};
  if (const Nodes* elements = items_if(args[2], Collection::List); is_container && elements) {
    made.elements = *elements;
  } else if (is_container) {
    made.items = expect_items(args[2]);
  }
  catalog_.budget.spend(made.elements.size() + made.items.size());
  return graph_.add(std::move(made));
}

Node Rebuilder::new_object(const Nodes& args) {
  catalog_.budget.spend(args.size());
  return graph_.add(Object{args[0], graph_.tuple({args.begin() + 1, args.end()}), true});
}

// (class, arguments, keywords)
Node Rebuilder::new_object_with_keywords(const Nodes& args) {
  const Nodes& given = expect_sequence(args[1], 0, "its pickle makes a call with arguments");
  catalog_.budget.spend(given.size());
  return graph_.add(Object{args[0], graph_.tuple(given), true, args[2]});
}

}  // namespace tensorsmith::detail
