# Four looks rendered by image filters, and three by LoRAs. The LoRAs have no prompt, so all that
# they render is what they learnt from their examples.
warm: {filter: warm}
cold: {filter: cold}
dark: {filter: dark}
sketch: {filter: sketch}
violet: {imitate: violet}
moss: {imitate: moss}
faded: {imitate: faded}
