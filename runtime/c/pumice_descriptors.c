/* The descriptor sets of a recording: one for each dispatch that runs. */
#include "pumice_program.h"

static pumice_status create_pool(pumice_recording *recording) {
    const pumice_program *program = recording->program;
    const pumice_entry *entry = &program->entry;
    VkDescriptorPoolSize sizes[PUMICE_BINDING_UNIFORMS + 1];
    for (size_t kind = 0; kind < PUMICE_COUNT(sizes); kind++) {
        sizes[kind].type = pumice_descriptor_type((pumice_binding_kind)kind);
        sizes[kind].descriptorCount = 1; /* none is not allowed */
    }
    for (uint32_t i = 0; i < entry->steps.count; i++) {
        if (entry->steps.items[i].kind != PUMICE_STEP_DISPATCH) continue;
        const pumice_kernel *kernel = &entry->kernels.items[entry->steps.items[i].kernel];
        sizes[PUMICE_BINDING_UNIFORMS].descriptorCount++;
        for (uint32_t j = 0; j < kernel->binding_count; j++) sizes[kernel->bindings[j]].descriptorCount++;
    }
    PUMICE_STRUCT(VkDescriptorPoolCreateInfo, info, DESCRIPTOR_POOL_CREATE_INFO);
    info.maxSets = sizes[PUMICE_BINDING_UNIFORMS].descriptorCount;
    info.poolSizeCount = PUMICE_COUNT(sizes);
    info.pPoolSizes = sizes;
    PUMICE_CREATE(program->device, DescriptorPool, info, recording->descriptor_pool);
    return PUMICE_OK;
}

static void write_descriptor(pumice_device *device, VkDescriptorSet set, uint32_t binding, pumice_binding_kind kind,
                             const pumice_span *span, VkImageView view) {
    VkDescriptorBufferInfo buffer = {VK_NULL_HANDLE, 0, 0};
    VkDescriptorImageInfo image = {VK_NULL_HANDLE, view, VK_IMAGE_LAYOUT_GENERAL};
    PUMICE_STRUCT(VkWriteDescriptorSet, write, WRITE_DESCRIPTOR_SET);
    write.dstSet = set;
    write.dstBinding = binding;
    write.descriptorCount = 1;
    write.descriptorType = pumice_descriptor_type(kind);
    if (span) {
        buffer.buffer = span->buffer;
        buffer.offset = span->offset;
        buffer.range = pumice_bound_bytes(span->nbytes);
        write.pBufferInfo = &buffer;
    } else {
        write.pImageInfo = &image;
    }
    device->vk.UpdateDescriptorSets(device->handle, 1, &write, 0, NULL);
}

static pumice_status describe_turn(pumice_recording *recording, const pumice_turn *turn, void *context) {
    (void)context;
    const pumice_program *program = recording->program;
    pumice_device *device = program->device;
    const pumice_step *step = turn->step;
    VkDescriptorSet *set = &recording->sets[step - program->entry.steps.items];
    if (step->kind != PUMICE_STEP_DISPATCH || *set) return PUMICE_OK;
    PUMICE_STRUCT(VkDescriptorSetAllocateInfo, info, DESCRIPTOR_SET_ALLOCATE_INFO);
    info.descriptorPool = recording->descriptor_pool;
    info.descriptorSetCount = 1;
    info.pSetLayouts = &program->pipelines[step->kernel].set_layout;
    PUMICE_TRY(
        pumice_vk(device, device->vk.AllocateDescriptorSets(device->handle, &info, set), "allocate a descriptor set"));

    const pumice_kernel *kernel = &program->entry.kernels.items[step->kernel];
    pumice_span uniforms = pumice_part(recording->uniforms, 0, sizeof(uint32_t) * kernel->uniform_words);
    if (kernel->uniform_words) write_descriptor(device, *set, 0, PUMICE_BINDING_UNIFORMS, &uniforms, VK_NULL_HANDLE);
    for (uint32_t i = 0; i < kernel->binding_count; i++) {
        uint32_t resource = step->resources[i];
        if (kernel->bindings[i] == PUMICE_BINDING_BUFFER)
            write_descriptor(device, *set, i + 1, PUMICE_BINDING_BUFFER, &recording->places[resource].inside,
                             VK_NULL_HANDLE);
        else
            write_descriptor(device, *set, i + 1, kernel->bindings[i], NULL, recording->textures[resource].view);
    }
    return PUMICE_OK;
}

pumice_status pumice_describe(pumice_recording *recording) {
    const pumice_program *program = recording->program;
    PUMICE_NEW(program->device, recording->sets, VkDescriptorSet, program->entry.steps.count);
    PUMICE_TRY(create_pool(recording));
    return pumice_walk(recording, describe_turn, NULL);
}
