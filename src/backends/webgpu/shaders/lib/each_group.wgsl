// An entry point that calls work(item, lane) on all THREADS lanes of one group for each item.
#param items u32

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) groups: vec3u,
        @builtin(local_invocation_index) lane: u32) {
  let item = group.y * groups.x + group.x;
  if item < params.items { work(item, lane); }
}
