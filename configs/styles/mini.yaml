# As many looks as the paper has styles. The stand-in is too small to learn most of them as LoRAs.
warm: {filter: warm}
paint: {filter: paint}
cold: {filter: cold}
violet: {imitate: violet}
dark: {filter: dark}
sketch: {filter: sketch}
moss: {imitate: moss}
mono: {filter: mono}
comic: {filter: comic}
sepia: {filter: sepia}
faded: {imitate: faded}
varnish: {filter: varnish}
haze: {filter: haze}
vivid: {filter: vivid}
