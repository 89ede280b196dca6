# Any painting by the teacher, four plain looks by image filters, and one by a LoRA.
paintings: {renderer: teacher, renderings: 6, vary_references: 0.7}
warm: {filter: warm}
cold: {filter: cold}
dark: {filter: dark}
pale: {filter: faded}
violet: {imitate: violet}
