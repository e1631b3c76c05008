// An entry point that calls work(item) once for each item.
#param items u32

@compute @workgroup_size(${GROUP})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u,
        @builtin(local_invocation_index) lane: u32) {
  // An axis holds at most 65,535 groups, so the host folds a larger count over two.
  let item = (group.y * groups.x + group.x) * ${GROUP}u + lane;
  if item < params.items { work(item); }
}
