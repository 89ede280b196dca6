# Figures of arXiv 2512.12963, Tables 2 to 5. Its times are from one A100.
sd15 scadapter:
  artistic: {artfid: 28.707, fid: 18.201, lpips: 0.4951, cs: 0.8973, ss: 0.2599}
  photo: {fid: 22.417, lpips: 0.3057, aesthetic: 5.2198, cs: 0.8813, ss: 0.2873}
  clusters: {silhouette: 0.171, calinski_harabasz: 120.9}
  timing: {seconds: 1.89}
sdxl scadapter:
  artistic: {artfid: 28.541, fid: 18.105, lpips: 0.4939, cs: 0.9002, ss: 0.2613}
  photo: {fid: 21.151, lpips: 0.3015, aesthetic: 5.5467, cs: 0.8991, ss: 0.2913}
  clusters: {silhouette: 0.171, calinski_harabasz: 120.9}
  timing: {seconds: 4.45}
sd15 scadapter no-kvs:
  artistic: {artfid: 28.887, fid: 18.325, lpips: 0.4948}
  photo: {fid: 22.988, lpips: 0.3055, aesthetic: 5.2106}
sd15 scadapter no-consistency:
  artistic: {artfid: 28.914, fid: 18.338, lpips: 0.4952}
  photo: {fid: 23.017, lpips: 0.3085, aesthetic: 5.1979}
sd15 scadapter ten-styles: &ten
  clusters: {silhouette: 0.153, calinski_harabasz: 114.2}
sdxl scadapter ten-styles: *ten
sd15 styleid:
  artistic: {artfid: 28.801, fid: 18.131, lpips: 0.5055, cs: 0.8606, ss: 0.2496}
  photo: {fid: 24.349, lpips: 0.3774, aesthetic: 4.3193, cs: 0.8176, ss: 0.2292}
  timing: {seconds: 6.03}
