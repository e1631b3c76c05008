var<workgroup> lane_sums: array<vec4f, THREADS>;
var<workgroup> eighth_sums: array<vec4f, 8>;

// Every lane gets the sum over the group. With two arrays, calls may follow each other directly.
fn group_sum(lane: u32, term: vec4f) -> vec4f {
  lane_sums[lane] = term;
  workgroupBarrier();
  if lane < 8u {
    var sum = vec4f();
    for (var i = 0u; i < THREADS; i += 8u) { sum += lane_sums[i + lane]; }
    eighth_sums[lane] = sum;
  }
  workgroupBarrier();
  return ((eighth_sums[0] + eighth_sums[1]) + (eighth_sums[2] + eighth_sums[3])) +
         ((eighth_sums[4] + eighth_sums[5]) + (eighth_sums[6] + eighth_sums[7]));
}
