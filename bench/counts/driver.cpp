// A Vulkan driver that has Mesa's RADV compile shaders for an AMD GPU that is not there, and only pretends to do the rest.
// Into the folder $COUNTS_FOLDER it writes ID.s for each pipeline, and a log of their names and dispatches.

#include <dlfcn.h>
#include <sys/mman.h>
#include <vulkan/vk_icd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <string>
#include <vector>

namespace {

void *const library = dlopen("libvulkan_radeon.so", RTLD_NOW);
const auto radv_function = reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(library, "vk_icdGetInstanceProcAddr"));
VkInstance radv_instance;
#define RADV(name) reinterpret_cast<PFN_##name>(radv_function(radv_instance, #name))

const std::string folder = std::getenv("COUNTS_FOLDER");
FILE *const calls = std::fopen((folder + "/calls").c_str(), "a");
constexpr VkDeviceSize HEAP_BYTES = VkDeviceSize{16} << 30;

// Stands for any object. The loader keeps its table in the first word of queues and command buffers.
struct Object {
  uintptr_t loader = ICD_LOADER_MAGIC;
  VkDeviceSize bytes = 0;
  VkPipeline bound = nullptr;
};

template <class Handle> Object &object(Handle handle) { return *reinterpret_cast<Object *>(handle); }
template <class Handle> void make(Handle &handle) { handle = reinterpret_cast<Handle>(new Object); }

VkResult succeed() { return VK_SUCCESS; }

VkResult create_any(VkDevice, const void *, const void *, void **made) {
  make(*made);
  return VK_SUCCESS;
}

VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *, VkInstance *made) {
  const VkResult result = reinterpret_cast<PFN_vkCreateInstance>(radv_function(nullptr, "vkCreateInstance"))(info, nullptr, made);
  radv_instance = *made;
  return result;
}

VkResult CreateDevice(VkPhysicalDevice gpu, const VkDeviceCreateInfo *asked, const VkAllocationCallbacks *, VkDevice *made) {
  std::vector<const char *> extensions{VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME};
  extensions.insert(extensions.end(), asked->ppEnabledExtensionNames, asked->ppEnabledExtensionNames + asked->enabledExtensionCount);
  VkDeviceCreateInfo info = *asked;
  info.enabledExtensionCount = extensions.size();
  info.ppEnabledExtensionNames = extensions.data();
  return RADV(vkCreateDevice)(gpu, &info, nullptr, made);
}

// On a software adapter lanecast neither tests nor times its kernels, which would fail here.
void GetPhysicalDeviceProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceProperties2 *out) {
  RADV(vkGetPhysicalDeviceProperties2)(gpu, out);
  out->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_CPU;
}

void GetPhysicalDeviceProperties(VkPhysicalDevice gpu, VkPhysicalDeviceProperties *out) {
  VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  GetPhysicalDeviceProperties2(gpu, &all);
  *out = all.properties;
}

void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties *out) {
  const VkMemoryPropertyFlags anything = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
                                         VK_MEMORY_PROPERTY_HOST_COHERENT_BIT | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  *out = {1, {{anything, 0}}, 1, {{HEAP_BYTES, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}}};
}

void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceMemoryProperties2 *out) {
  GetPhysicalDeviceMemoryProperties(gpu, &out->memoryProperties);
  auto *budget = static_cast<VkPhysicalDeviceMemoryBudgetPropertiesEXT *>(out->pNext);
  if (budget && budget->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT) budget->heapBudget[0] = HEAP_BYTES;
}

void GetDeviceQueue(VkDevice, uint32_t, uint32_t, VkQueue *out) { make(*out); }

VkResult AllocateCommandBuffers(VkDevice, const VkCommandBufferAllocateInfo *info, VkCommandBuffer *made) {
  for (uint32_t index = 0; index < info->commandBufferCount; index++) make(made[index]);
  return VK_SUCCESS;
}

VkResult AllocateDescriptorSets(VkDevice, const VkDescriptorSetAllocateInfo *info, VkDescriptorSet *made) {
  for (uint32_t index = 0; index < info->descriptorSetCount; index++) make(made[index]);
  return VK_SUCCESS;
}

VkResult CreateBuffer(VkDevice, const VkBufferCreateInfo *info, const void *, VkBuffer *made) {
  make(*made);
  object(*made).bytes = info->size;
  return VK_SUCCESS;
}

void GetBufferMemoryRequirements(VkDevice, VkBuffer buffer, VkMemoryRequirements *out) { *out = {object(buffer).bytes, 256, 1}; }

VkResult AllocateMemory(VkDevice, const VkMemoryAllocateInfo *info, const void *, void **made) {
  *made = mmap(nullptr, info->allocationSize, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | MAP_PRIVATE, -1, 0);
  return *made != MAP_FAILED ? VK_SUCCESS : VK_ERROR_OUT_OF_DEVICE_MEMORY;
}

VkResult MapMemory(VkDevice, char *memory, VkDeviceSize offset, VkDeviceSize, VkMemoryMapFlags, void **out) {
  *out = memory + offset;
  return VK_SUCCESS;
}

VkResult GetSemaphoreCounterValue(VkDevice, VkSemaphore, uint64_t *out) {
  *out = UINT32_MAX;
  return VK_SUCCESS;
}

void save(VkDevice device, VkPipeline pipeline) {
  std::ofstream file(folder + "/" + std::to_string(reinterpret_cast<uintptr_t>(pipeline)) + ".s");
  const VkPipelineExecutableInfoKHR shader{VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR, nullptr, pipeline};
  uint32_t count = 0;

  RADV(vkGetPipelineExecutableStatisticsKHR)(device, &shader, &count, nullptr);
  std::vector<VkPipelineExecutableStatisticKHR> statistics(count);
  RADV(vkGetPipelineExecutableStatisticsKHR)(device, &shader, &count, statistics.data());
  for (const auto &it : statistics) file << "; " << it.name << " = " << it.value.u64 << "\n";

  // The first call gives their number, the second their sizes. The last is the machine code.
  const auto list = RADV(vkGetPipelineExecutableInternalRepresentationsKHR);
  list(device, &shader, &count, nullptr);
  std::vector<VkPipelineExecutableInternalRepresentationKHR> forms(count);
  list(device, &shader, &count, forms.data());
  std::string code(forms.back().dataSize, '\0');
  forms.back().pData = code.data();
  list(device, &shader, &count, forms.data());
  file << code.c_str();
}

VkResult CreateComputePipelines(VkDevice device, VkPipelineCache, uint32_t count, const VkComputePipelineCreateInfo *infos,
                                const void *, VkPipeline *made) {
  for (uint32_t index = 0; index < count; index++) {
    VkComputePipelineCreateInfo info = infos[index];
    info.flags |= VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR | VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR;
    if (const VkResult failure = RADV(vkCreateComputePipelines)(device, nullptr, 1, &info, nullptr, &made[index])) return failure;
    save(device, made[index]);
  }
  return VK_SUCCESS;
}

VkResult SetDebugUtilsObjectName(VkDevice, const VkDebugUtilsObjectNameInfoEXT *info) {
  if (info->objectType == VK_OBJECT_TYPE_PIPELINE) std::fprintf(calls, "name %lu %s\n", info->objectHandle, info->pObjectName);
  return VK_SUCCESS;
}

void CmdBindPipeline(VkCommandBuffer commands, VkPipelineBindPoint, VkPipeline pipeline) { object(commands).bound = pipeline; }

void CmdDispatch(VkCommandBuffer commands, uint32_t, uint32_t, uint32_t) {
  std::fprintf(calls, "dispatch %lu\n", reinterpret_cast<uintptr_t>(object(commands).bound));
}

PFN_vkVoidFunction GetDeviceProcAddr(VkDevice, const char *);

#define OWN(name) {"vk" #name, reinterpret_cast<PFN_vkVoidFunction>(name)}
const std::map<std::string, PFN_vkVoidFunction> own = {
    OWN(AllocateCommandBuffers),
    OWN(AllocateDescriptorSets),
    OWN(AllocateMemory),
    OWN(CmdBindPipeline),
    OWN(CmdDispatch),
    OWN(CreateBuffer),
    OWN(CreateComputePipelines),
    OWN(CreateDevice),
    OWN(CreateInstance),
    OWN(GetBufferMemoryRequirements),
    OWN(GetDeviceProcAddr),
    OWN(GetDeviceQueue),
    OWN(GetPhysicalDeviceMemoryProperties),
    OWN(GetPhysicalDeviceMemoryProperties2),
    OWN(GetPhysicalDeviceProperties),
    OWN(GetPhysicalDeviceProperties2),
    OWN(GetSemaphoreCounterValue),
    OWN(MapMemory),
    OWN(SetDebugUtilsObjectName),
};

// Ours, under its own name or an extension's.
PFN_vkVoidFunction own_or(PFN_vkVoidFunction other, std::string name) {
  if (name.ends_with("KHR") || name.ends_with("EXT")) name.resize(name.size() - 3);
  return own.contains(name) ? own.at(name) : other;
}

PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *letters) {
  const std::string name = letters;
  const PFN_vkVoidFunction real = RADV(vkGetDeviceProcAddr)(device, letters);
  const bool compiles = name == "vkCreateShaderModule" || name == "vkCreateDescriptorSetLayout" ||
                        name == "vkCreatePipelineLayout" || name.starts_with("vkGetPipelineExecutable");
  if (!real || compiles) return real;
  const auto pretence = name.starts_with("vkCreate") ? reinterpret_cast<PFN_vkVoidFunction>(create_any)
                                                     : reinterpret_cast<PFN_vkVoidFunction>(succeed);
  return own_or(pretence, name);
}

} // namespace

extern "C" VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
  return reinterpret_cast<PFN_vkNegotiateLoaderICDInterfaceVersion>(dlsym(library, __func__))(version);
}

extern "C" PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
  return own_or(radv_function(instance, name), name);
}
